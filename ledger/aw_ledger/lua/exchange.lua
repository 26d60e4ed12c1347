-- A hint is "<rank><position> due session reference".
--   :aside:<tenant>  the position of each of its requests that is set aside, by when that is due
--   :next:<tenant>   hints of those that could run, in order. One that disagrees with `:aside` is out of date
--   :held            tenants that are at a limit, by when to look again
--   :out             "<tenant> <hint>" for each that a replica has been given, by when to list it again
--   :tenants         those that have an `:aside`, by when the last is due

local HELD, OUT, TENANTS = base .. ':held', base .. ':out', base .. ':tenants'
local EXEMPT, BLOCKED, AT_ONCE = '0', '3', 1000

if offer.digest ~= '' and redis.call('PEXPIRE', TABLE, HINT_LIFE) == 0 and not offer.table then return {} end
allow_when_full()
for tenant, terms in pairs(offer.table or {}) do redis.call('HSET', TABLE, tenant, cjson.encode(terms)) end
if offer.table then redis.call('PEXPIRE', TABLE, HINT_LIFE) end
local was_idle, depths = redis.call('EXISTS', ROTA) == 0, {}

local function read(hint)
  return string.match(hint, '^(%d)(%S+) (%d+)')
end

local function contend(tenant)
  redis.call('ZREM', HELD, tenant)
  if redis.call('EXISTS', base .. ':next:' .. tenant) == 1 then rota.join(tenant, terms_of(tenant).weight) end
end

local function depth(tenant)
  redis.call('ZREMRANGEBYSCORE', base .. ':aside:' .. tenant, 0, ms)
  return redis.call('ZCARD', base .. ':aside:' .. tenant)
end

local listed = {}
local function list(tenant, hint)
  local rank, position, due = read(hint)
  redis.call('ZADD', base .. ':aside:' .. tenant, due, position)
  if rank ~= BLOCKED then redis.call('ZADD', base .. ':next:' .. tenant, 0, hint) end
  listed[tenant] = math.max(listed[tenant] or 0, tonumber(due))
end

for _, tenant in ipairs(offer.refunds) do redis.call('RPOP', base .. ':starts:' .. tenant) end
for _, gone in ipairs(offer.unlisted) do redis.call('ZREM', base .. ':aside:' .. gone[1], gone[2]) end
for _, out in ipairs(offer.received) do redis.call('ZREM', OUT, out) end
for _, out in ipairs(redis.call('ZRANGE', OUT, 0, ms, 'BYSCORE', 'LIMIT', 0, AT_ONCE)) do
  redis.call('ZREM', OUT, out)
  local tenant, hint = string.match(out, '(%S+) (.*)')
  if not redis.call('ZSCORE', base .. ':aside:' .. tenant, (select(2, read(hint)))) then list(tenant, hint) end
end
for _, out in ipairs(offer.hints) do list(string.match(out, '(%S+) (.*)')) end
for tenant, due in pairs(listed) do
  redis.call('PEXPIRE', base .. ':aside:' .. tenant, HINT_LIFE)
  redis.call('PEXPIRE', base .. ':next:' .. tenant, HINT_LIFE)
  redis.call('ZADD', TENANTS, 'GT', due, tenant)
  depths[#depths + 1] = {tenant, depth(tenant)}
  contend(tenant)
end
if next(listed) then
  redis.call('ZREMRANGEBYSCORE', TENANTS, 0, ms)
  redis.call('PEXPIRE', TENANTS, HINT_LIFE)
end
for _, tenant in ipairs(offer.ended) do contend(tenant) end
-- A limit may have been raised.
local held_before = offer.changed and '+inf' or ms
for _, tenant in ipairs(redis.call('ZRANGE', HELD, 0, held_before, 'BYSCORE')) do contend(tenant) end

local function grant(tenant, leave)
  if leave == 'queue' then
    local most = terms_of(tenant).queued
    if most >= 0 and depth(tenant) + fleet_has(tenant, WAITING) >= most then return false end
    hold(tenant, WAITING)
    return true
  end
  local new = leave == 'start'
  if new and offer.recalls and redis.call('EXISTS', base .. ':next:' .. tenant) == 1 then return false end
  if held_until(tenant, new) or (new and another_has_waited_longer(tenant)) then return false end
  count_start(tenant, new)
  return true
end

local granted = {}
for i, ask in ipairs(offer.asks) do
  granted[i] = 0
  while granted[i] < ask[3] and grant(ask[1], ask[2]) do granted[i] = granted[i] + 1 end
end

-- The tenant's first hint that is up to date. With none, or at a limit, it leaves the rota.
local dropped = 0
local function first_hint(tenant)
  local key = base .. ':next:' .. tenant
  while dropped < AT_ONCE do
    local hint = redis.call('ZRANGE', key, 0, 0)[1]
    if not hint then return rota.leave(tenant) end
    local rank, position, due = read(hint)
    if tonumber(redis.call('ZSCORE', base .. ':aside:' .. tenant, position)) == tonumber(due) and tonumber(due) > ms + LAST_CALL then
      local retry = held_until(tenant, rank ~= EXEMPT)
      if not retry then return hint end
      redis.call('ZADD', HELD, retry, tenant)
      redis.call('PEXPIRE', HELD, HINT_LIFE)
      return rota.leave(tenant)
    end
    redis.call('ZREM', key, hint)
    dropped = dropped + 1
  end
end

local function weight_of(tenant)
  return terms_of(tenant).weight
end

-- So that replicas aren't told of a tenant that can run nothing.
for tenant in pairs(listed) do first_hint(tenant) end

local recalled = {}
while #recalled < offer.wanted and dropped < AT_ONCE do
  local tenant = rota.choose(offer.slots, offer.in_slots, weight_of)
  if not tenant then break end
  local hint = first_hint(tenant)
  if hint then
    local rank, position = read(hint)
    redis.call('ZREM', base .. ':next:' .. tenant, hint)
    redis.call('ZREM', base .. ':aside:' .. tenant, position)
    recalled[#recalled + 1] = tenant .. ' ' .. hint
    redis.call('ZADD', OUT, ms + LEASE, recalled[#recalled])
    count_start(tenant, rank ~= EXEMPT)
    offer.in_slots[tenant] = (offer.in_slots[tenant] or 0) + 1
    rota.charge(tenant, weight_of(tenant))
    first_hint(tenant)
  end
end
if #recalled > 0 then redis.call('PEXPIRE', OUT, math.max(HINT_LIFE, 2 * LEASE)) end

rota.save()
save_holdings()
local contenders, retry = redis.call('ZCARD', ROTA), redis.call('ZRANGE', HELD, 0, 0, 'WITHSCORES')[2]
return {recalled, granted, depths, contenders, was_idle and contenders > 0 and 1 or 0, retry and retry - ms or -1}
