-- Tenants' terms, and how much of their limits the fleet is using.
--   :table:<digest>    each tenant's terms, as in `Terms`, and the default's under ''
--   :holdings          by replica: when its holdings lapse, and each tenant's, as in `Holding`
--   :starts:<tenant>   when the tenant's last new turns began, in milliseconds

local TERMS, HOLDINGS = keys.backlog .. ':table:' .. args.digest, keys.backlog .. ':holdings'
local RUNNING, WAITING, ASKING_SINCE = 1, 2, 3
local known_terms, others = {}, nil

local function starts_of(tenant) return keys.backlog .. ':starts:' .. tenant end

local function terms_of(tenant)
  if not known_terms[tenant] then
    local stored = args.digest == '' and {} or redis.call('HMGET', TERMS, tenant, '')
    local weight, concurrency, rate, queued = unpack(cjson.decode(stored[1] or stored[2] or '[1,-1,-1,-1]'))
    known_terms[tenant] = {weight = weight, concurrency = concurrency, rate = rate, queued = queued}
  end
  return known_terms[tenant]
end

local function weight_of(tenant)
  return terms_of(tenant).weight
end

-- A silent replica is taken for dead only if Redis has been there to hear it.
local function other_replicas_holdings()
  if others then return others end
  others = {}
  for replica, stored in pairs(read_hash(HOLDINGS)) do
    local lapses, holdings = unpack(cjson.decode(stored))
    if lapses <= now_ms and args.redis_healthy_ms >= LEASE_MS then
      redis.call('HDEL', HOLDINGS, replica)
    elseif replica ~= args.replica then
      others[#others + 1] = holdings
    end
  end
  return others
end

local function held(holdings, tenant, field)
  return holdings[tenant] and holdings[tenant][field] or 0
end

local function held_by_fleet(tenant, field)
  local sum = held(args.holdings, tenant, field)
  for _, holdings in ipairs(other_replicas_holdings()) do sum = sum + held(holdings, tenant, field) end
  return sum
end

local function add_holding(tenant, field)
  args.holdings[tenant] = args.holdings[tenant] or {0, 0, 0}
  args.holdings[tenant][field] = args.holdings[tenant][field] + 1
end

-- When to look again at a tenant that is at a limit. Nil if it may run a turn now.
local function limited_until(tenant, is_new_turn)
  local terms = terms_of(tenant)
  if is_new_turn and terms.rate == 0 then return now_ms + RATE_WINDOW_MS end
  if is_new_turn and terms.rate > 0 then
    local oldest = tonumber(redis.call('LINDEX', starts_of(tenant), -terms.rate))
    if oldest and oldest + RATE_WINDOW_MS > now_ms then return oldest + RATE_WINDOW_MS end
  end
  if terms.concurrency >= 0 and held_by_fleet(tenant, RUNNING) >= terms.concurrency then return now_ms + 1000 end
end

local function count_start(tenant, is_new_turn)
  local terms = terms_of(tenant)
  if is_new_turn and terms.rate > 0 then
    redis.call('RPUSH', starts_of(tenant), digits(now_ms))
    -- Dropping two for each that is added keeps the list short even under a rate that is never reached.
    local second = tonumber(redis.call('LINDEX', starts_of(tenant), 1))
    if second and second + RATE_WINDOW_MS <= now_ms then redis.call('LTRIM', starts_of(tenant), 2, -1) end
    redis.call('LTRIM', starts_of(tenant), -terms.rate, -1)
    expire(starts_of(tenant), RATE_WINDOW_MS)
  end
  if terms.concurrency >= 0 or terms.rate >= 0 then add_holding(tenant, RUNNING) end
end

-- Without this, a replica that keeps ending turns would keep all of the tenant's share.
local function another_replica_has_waited_longer(tenant)
  for _, holdings in ipairs(other_replicas_holdings()) do
    local theirs = held(holdings, tenant, ASKING_SINCE)
    if theirs > 0 and theirs + 1 < held(args.holdings, tenant, ASKING_SINCE) then return true end
  end
end

local function save_holdings()
  if next(args.holdings) == nil then return redis.call('HDEL', HOLDINGS, args.replica) end
  redis.call('HSET', HOLDINGS, args.replica, cjson.encode({now_ms + LEASE_MS, args.holdings}))
  expire(HOLDINGS, math.max(HINT_MS, 2 * LEASE_MS))
end
