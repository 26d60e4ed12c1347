-- Counts each tenant's requests that are set aside. See `Backlog.queued`, and `exchange.lua` for the keys.

local counts = {}
for _, tenant in ipairs(redis.call('ZRANGE', keys.backlog .. ':tenants', digits(now_ms), '+inf', 'BYSCORE')) do
  local count = redis.call('ZCOUNT', keys.backlog .. ':aside:' .. tenant, '(' .. digits(now_ms), '+inf')
  local at_limit = redis.call('ZSCORE', keys.backlog .. ':held', tenant)
  if count > 0 then counts[#counts + 1] = answer {tenant = tenant, count = count, at_limit = at_limit} end
end
return answer {tenants = counts}
