-- Stride scheduling among the tenants that have a request which could run. Each has a pass, and the lowest goes next.
-- A turn adds the inverse of the tenant's weight to its pass.
--   :rota      those tenants, by their pass
--   :left      the passes of tenants that have left, so that none gains by leaving and joining again
--   :strides   `clock`, the pass that a newcomer gets; `total`, the sum of the weights; `w:<tenant>`, each weight

local CONTENDERS, LEFT, STRIDES = keys.backlog .. ':rota', keys.backlog .. ':left', keys.backlog .. ':strides'
local stored_strides = redis.call('HMGET', STRIDES, 'clock', 'total')
local stride = {clock = tonumber(stored_strides[1]) or 0, total = tonumber(stored_strides[2]) or 0}

function stride.join(tenant, weight)
  local old_weight = tonumber(redis.call('HGET', STRIDES, 'w:' .. tenant))
  if not redis.call('ZSCORE', CONTENDERS, tenant) then
    redis.call('ZADD', CONTENDERS, math.max(stride.clock, tonumber(redis.call('ZSCORE', LEFT, tenant)) or 0), tenant)
  end
  if old_weight ~= weight then
    redis.call('HSET', STRIDES, 'w:' .. tenant, weight)
    stride.total = stride.total + weight - (old_weight or 0)
  end
  stride.changed = true
end

function stride.leave(tenant)
  local pass = redis.call('ZSCORE', CONTENDERS, tenant)
  if not pass then return end
  redis.call('ZREM', CONTENDERS, tenant)
  stride.total = stride.total - (tonumber(redis.call('HGET', STRIDES, 'w:' .. tenant)) or 0)
  redis.call('HDEL', STRIDES, 'w:' .. tenant)
  if redis.call('EXISTS', CONTENDERS) == 0 then stride.total = 0 end
  redis.call('ZADD', LEFT, pass, tenant)
  redis.call('ZREMRANGEBYSCORE', LEFT, '-inf', stride.clock)
  stride.changed = true
end

-- So that long turns don't gather every slot, a tenant that has its share of them is skipped, and earns no credit.
function stride.choose(slots, slots_in_use, weight_of)
  local skipped = {}
  while true do
    local tenant, pass = unpack(redis.call('ZRANGE', CONTENDERS, #skipped, #skipped, 'WITHSCORES'))
    if not tenant then return skipped[1] end
    stride.join(tenant, weight_of(tenant))
    if (slots_in_use[tenant] or 0) < slots * weight_of(tenant) / stride.total then
      for _, other in ipairs(skipped) do redis.call('ZADD', CONTENDERS, pass, other) end
      return tenant
    end
    skipped[#skipped + 1] = tenant
  end
end

function stride.charge(tenant, weight)
  local pass = tonumber(redis.call('ZSCORE', CONTENDERS, tenant))
  stride.clock = math.max(stride.clock + 1 / math.max(stride.total, weight), pass)
  redis.call('ZADD', CONTENDERS, pass + 1 / weight, tenant)
  stride.changed = true
end

function stride.save()
  if not stride.changed then return end
  redis.call('HSET', STRIDES, 'clock', stride.clock, 'total', stride.total)
  for _, key in ipairs {CONTENDERS, LEFT, STRIDES} do expire(key, HINT_MS) end
end
