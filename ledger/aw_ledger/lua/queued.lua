local ms, counts = math.floor(now / 1000), {}
for _, tenant in ipairs(redis.call('ZRANGE', KEYS[1] .. ':tenants', ms, '+inf', 'BYSCORE')) do
  local count = redis.call('ZCOUNT', KEYS[1] .. ':aside:' .. tenant, '(' .. string.format('%d', ms), '+inf')
  if count > 0 then counts[#counts + 1] = {tenant, count, redis.call('ZSCORE', KEYS[1] .. ':held', tenant) and 1 or 0} end
end
return counts
