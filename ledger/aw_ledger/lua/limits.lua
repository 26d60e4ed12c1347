-- Tenants' terms, and what the fleet has used of them. Times here are milliseconds.
--   :table:<digest>   each tenant's terms, and the default's under ''
--   :holdings         by replica: when its holdings lapse, and what they are
--   :starts:<tenant>  the times of its last new turns

local offer, ms = cjson.decode(ARGV[1]), math.floor(now / 1000)
local TABLE, HOLDINGS = base .. ':table:' .. offer.digest, base .. ':holdings'
local known_terms, others = {}, nil

local function terms_of(tenant)
  if not known_terms[tenant] then
    local stored = offer.digest == '' and {} or redis.call('HMGET', TABLE, tenant, '')
    local weight, concurrency, rate, queued = unpack(cjson.decode(stored[1] or stored[2] or '[1,-1,-1,-1]'))
    known_terms[tenant] = {weight = weight, concurrency = concurrency, rate = rate, queued = queued}
  end
  return known_terms[tenant]
end

-- A replica that Redis hasn't heard from is gone only if Redis has been there to hear.
local function other_replicas()
  if others then return others end
  others = {}
  local flat = redis.call('HGETALL', HOLDINGS)
  for i = 1, #flat, 2 do
    local lapses, holdings = unpack(cjson.decode(flat[i + 1]))
    if lapses <= ms and offer.calm >= LEASE then
      redis.call('HDEL', HOLDINGS, flat[i])
    elseif flat[i] ~= offer.replica then
      others[#others + 1] = holdings
    end
  end
  return others
end

local RUNNING, WAITING, ASKING_SINCE = 1, 2, 3

local function fleet_has(tenant, field)
  local sum = offer.holdings[tenant] and offer.holdings[tenant][field] or 0
  for _, holdings in ipairs(other_replicas()) do sum = sum + (holdings[tenant] and holdings[tenant][field] or 0) end
  return sum
end

local function hold(tenant, field)
  offer.holdings[tenant] = offer.holdings[tenant] or {0, 0, 0}
  offer.holdings[tenant][field] = offer.holdings[tenant][field] + 1
end

-- Nil if it may run a turn now. Otherwise, when to look again.
local function held_until(tenant, new)
  local terms = terms_of(tenant)
  if new and terms.rate == 0 then return ms + RATE_WINDOW end
  if new and terms.rate > 0 then
    local oldest = tonumber(redis.call('LINDEX', base .. ':starts:' .. tenant, -terms.rate))
    if oldest and oldest + RATE_WINDOW > ms then return oldest + RATE_WINDOW end
  end
  if terms.concurrency >= 0 and fleet_has(tenant, RUNNING) >= terms.concurrency then return ms + 1000 end
end

local function count_start(tenant, new)
  local terms, starts = terms_of(tenant), base .. ':starts:' .. tenant
  if new and terms.rate > 0 then
    redis.call('RPUSH', starts, ms)
    redis.call('LTRIM', starts, -terms.rate, -1)
    redis.call('PEXPIRE', starts, RATE_WINDOW)
  end
  if terms.concurrency >= 0 or terms.rate >= 0 then hold(tenant, RUNNING) end
end

-- A replica that keeps ending turns would otherwise keep all of the tenant's share.
local function another_has_waited_longer(tenant)
  local since = offer.holdings[tenant] and offer.holdings[tenant][ASKING_SINCE] or 0
  for _, holdings in ipairs(other_replicas()) do
    local theirs = holdings[tenant] and holdings[tenant][ASKING_SINCE] or 0
    if theirs > 0 and theirs + 1 < since then return true end
  end
end

local function save_holdings()
  if next(offer.holdings) == nil then return redis.call('HDEL', HOLDINGS, offer.replica) end
  redis.call('HSET', HOLDINGS, offer.replica, cjson.encode({ms + LEASE, offer.holdings}))
  redis.call('PEXPIRE', HOLDINGS, math.max(HINT_LIFE, 2 * LEASE))
end

