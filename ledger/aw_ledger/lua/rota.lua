-- Whose turn it is: `rota.py` explains. The keys all start with KEYS[1], and so have its hash tag.
--   :rota     tenants that have a request which could run, each with its place
--   :left     the places of those that have left it
--   :strides  `clock`, `total`, and each one's weight as `w:<tenant>`

local base = KEYS[1]
local ROTA, LEFT, STRIDES = base .. ':rota', base .. ':left', base .. ':strides'
local strides = redis.call('HMGET', STRIDES, 'clock', 'total')
local rota = {clock = tonumber(strides[1]) or 0, total = tonumber(strides[2]) or 0}

function rota.join(tenant, weight)
  local was = tonumber(redis.call('HGET', STRIDES, 'w:' .. tenant))
  if not redis.call('ZSCORE', ROTA, tenant) then
    redis.call('ZADD', ROTA, math.max(rota.clock, tonumber(redis.call('ZSCORE', LEFT, tenant)) or 0), tenant)
  end
  if was ~= weight then
    redis.call('HSET', STRIDES, 'w:' .. tenant, weight)
    rota.total = rota.total + weight - (was or 0)
  end
  rota.changed = true
end

function rota.leave(tenant)
  local tag = redis.call('ZSCORE', ROTA, tenant)
  if not tag then return end
  redis.call('ZREM', ROTA, tenant)
  rota.total = rota.total - (tonumber(redis.call('HGET', STRIDES, 'w:' .. tenant)) or 0)
  redis.call('HDEL', STRIDES, 'w:' .. tenant)
  if redis.call('EXISTS', ROTA) == 0 then rota.total = 0 end
  redis.call('ZADD', LEFT, tag, tenant)
  redis.call('ZREMRANGEBYSCORE', LEFT, '-inf', rota.clock)
  rota.changed = true
end

function rota.choose(slots, in_slots, weight_of)
  local passed = {}
  while true do
    local tenant, tag = unpack(redis.call('ZRANGE', ROTA, #passed, #passed, 'WITHSCORES'))
    if not tenant then return passed[1] end
    rota.join(tenant, weight_of(tenant))
    if (in_slots[tenant] or 0) < slots * weight_of(tenant) / rota.total then
      for _, other in ipairs(passed) do redis.call('ZADD', ROTA, tag, other) end
      return tenant
    end
    passed[#passed + 1] = tenant
  end
end

function rota.charge(tenant, weight)
  local tag = tonumber(redis.call('ZSCORE', ROTA, tenant))
  rota.clock = math.max(rota.clock + 1 / math.max(rota.total, weight), tag)
  redis.call('ZADD', ROTA, tag + 1 / weight, tenant)
end

function rota.save()
  if not rota.changed then return end
  redis.call('HSET', STRIDES, 'clock', rota.clock, 'total', rota.total)
  for _, key in ipairs({ROTA, LEFT, STRIDES}) do redis.call('PEXPIRE', key, HINT_LIFE) end
end

