-- One replica's exchange with the backlog. See `Offer` and `Answer` in `backlog.py`.
-- A hint is "<rank><position> due session reference", so that hints sort by rank and then in stream order.
--   :aside:<tenant>   the position of each of the tenant's requests that is set aside, by when it is due
--   :next:<tenant>    the hints of those that could run. A hint that disagrees with `:aside` is out of date
--   :held             the tenants that are at a limit, by when to look again
--   :out              "<tenant> <hint>" for each hint that a replica has been given, by when to list it again
--   :tenants          the tenants that have an `:aside`, by when the last of it is due
-- uses: stride limits

local LIMITED, OUT, TENANTS = keys.backlog .. ':held', keys.backlog .. ':out', keys.backlog .. ':tenants'
local EXEMPT, BLOCKED, MOST_AT_ONCE = '0', '3', 1000
local dropped_hints = 0

local function aside_of(tenant) return keys.backlog .. ':aside:' .. tenant end
local function hints_of(tenant) return keys.backlog .. ':next:' .. tenant end

local function read_hint(hint)
  local rank, position, due = string.match(hint, '^(%d)(%S+) (%d+)')
  return {text = hint, rank = rank, position = position, due = tonumber(due)}
end

local function read_tenant_and_hint(text)
  local tenant, hint = string.match(text, '(%S+) (.*)')
  return tenant, read_hint(hint)
end

local function contend(tenant)
  redis.call('ZREM', LIMITED, tenant)
  if redis.call('EXISTS', hints_of(tenant)) == 1 then stride.join(tenant, weight_of(tenant)) end
end

local function depth(tenant)
  redis.call('ZREMRANGEBYSCORE', aside_of(tenant), 0, digits(now_ms))
  return redis.call('ZCARD', aside_of(tenant))
end

-- The tenant's first hint that is up to date. With none, or at a limit, the tenant stops contending.
local function first_hint(tenant)
  while dropped_hints < MOST_AT_ONCE do
    local text = redis.call('ZRANGE', hints_of(tenant), 0, 0)[1]
    if not text then return stride.leave(tenant) end
    local hint = read_hint(text)
    if tonumber(redis.call('ZSCORE', aside_of(tenant), hint.position)) == hint.due and hint.due > now_ms + LAST_CALL_MS then
      local look_again = limited_until(tenant, hint.rank ~= EXEMPT)
      if not look_again then return hint end
      redis.call('ZADD', LIMITED, digits(look_again), tenant)
      expire(LIMITED, HINT_MS)
      return stride.leave(tenant)
    end
    redis.call('ZREM', hints_of(tenant), text)
    dropped_hints = dropped_hints + 1
  end
end

local function save_terms()
  for tenant, terms in pairs(args.terms) do redis.call('HSET', TERMS, tenant, cjson.encode(terms)) end
  expire(TERMS, HINT_MS)
end

-- Lists the replica's hints, and again each that some replica was given and never confirmed. Returns their tenants,
-- each with when the last of those hints is due.
local function list_hints()
  local last_due = {}
  local function list(tenant, hint)
    redis.call('ZADD', aside_of(tenant), digits(hint.due), hint.position)
    if hint.rank ~= BLOCKED then redis.call('ZADD', hints_of(tenant), 0, hint.text) end
    last_due[tenant] = math.max(last_due[tenant] or 0, hint.due)
  end
  for _, text in ipairs(redis.call('ZRANGE', OUT, 0, digits(now_ms), 'BYSCORE', 'LIMIT', 0, MOST_AT_ONCE)) do
    redis.call('ZREM', OUT, text)
    local tenant, hint = read_tenant_and_hint(text)
    if not redis.call('ZSCORE', aside_of(tenant), hint.position) then list(tenant, hint) end
  end
  for _, text in ipairs(args.hints) do list(read_tenant_and_hint(text)) end
  return last_due
end

-- Returns how many requests each of the tenants has set aside.
local function register_tenants(last_due)
  local depths = {}
  for tenant, due in pairs(last_due) do
    expire(aside_of(tenant), HINT_MS)
    expire(hints_of(tenant), HINT_MS)
    redis.call('ZADD', TENANTS, 'GT', digits(due), tenant)
    depths[tenant] = depth(tenant)
    contend(tenant)
  end
  if next(last_due) then
    redis.call('ZREMRANGEBYSCORE', TENANTS, 0, digits(now_ms))
    expire(TENANTS, HINT_MS)
  end
  return depths
end

-- Returns the tenants that may now be past their limits.
local function release_from_limits()
  local due = args.terms_changed and '+inf' or digits(now_ms)  -- A limit may have been raised.
  local released = redis.call('ZRANGE', LIMITED, 0, due, 'BYSCORE')
  for _, tenant in ipairs(args.ended) do released[#released + 1] = tenant end
  for _, tenant in ipairs(released) do contend(tenant) end
  return released
end

local function let_wait(tenant)
  local most = terms_of(tenant).queued
  if most >= 0 and depth(tenant) + held_by_fleet(tenant, WAITING) >= most then return false end
  add_holding(tenant, WAITING)
  return true
end

local function let_run(tenant, is_new_turn)
  if is_new_turn and args.recalls and redis.call('EXISTS', hints_of(tenant)) == 1 then return false end
  if limited_until(tenant, is_new_turn) or (is_new_turn and another_replica_has_waited_longer(tenant)) then return false end
  count_start(tenant, is_new_turn)
  return true
end

local function grant(ask)
  for count = 0, ask.times - 1 do
    if ask.permission == 'wait' then
      if not let_wait(ask.tenant) then return count end
    elseif not let_run(ask.tenant, ask.permission == 'start') then
      return count
    end
  end
  return ask.times
end

local function by_weight()
  return stride.choose(args.slots, args.slots_in_use, weight_of)
end

-- With fairness off, all tenants are in one line.
local first_hints
local function in_stream_order()
  if not first_hints then
    first_hints = {}
    for _, tenant in ipairs(redis.call('ZRANGE', CONTENDERS, 0, -1)) do first_hints[tenant] = first_hint(tenant) end
  end
  local first
  for tenant, hint in pairs(first_hints) do
    if not first or hint.text < first_hints[first].text then first = tenant end
  end
  return first
end

local function give_out(tenant, hint)
  redis.call('ZREM', hints_of(tenant), hint.text)
  redis.call('ZREM', aside_of(tenant), hint.position)
  redis.call('ZADD', OUT, digits(now_ms + LEASE_MS), tenant .. ' ' .. hint.text)
  expire(OUT, math.max(HINT_MS, 2 * LEASE_MS))
  count_start(tenant, hint.rank ~= EXEMPT)
  args.slots_in_use[tenant] = (args.slots_in_use[tenant] or 0) + 1
  stride.charge(tenant, weight_of(tenant))
  return tenant .. ' ' .. hint.text
end

local function recall()
  local recalled, choose = {}, args.fair and by_weight or in_stream_order
  while #recalled < args.wanted and dropped_hints < MOST_AT_ONCE do
    local tenant = choose()
    if not tenant then break end
    local hint = first_hint(tenant)
    if hint then
      recalled[#recalled + 1] = give_out(tenant, hint)
      hint = first_hint(tenant)
    end
    if first_hints then first_hints[tenant] = hint end
  end
  return recalled
end

if args.digest ~= '' and not expire(TERMS, HINT_MS) and not args.terms then return answer {needs_terms = true} end
allow_when_full()
if args.terms then save_terms() end
local was_idle = redis.call('EXISTS', CONTENDERS) == 0

for _, tenant in ipairs(args.refunds) do redis.call('RPOP', starts_of(tenant)) end
for _, taken in ipairs(args.unlisted) do redis.call('ZREM', aside_of(taken.tenant), taken.position) end
for _, text in ipairs(args.received) do redis.call('ZREM', OUT, text) end
local depths = register_tenants(list_hints())
local released = release_from_limits()

local granted = {}
for i, ask in ipairs(args.asks) do granted[i] = grant(ask) end
-- A tenant that can run nothing stops contending, so that it isn't announced, and is still listed as at its limit.
for tenant in pairs(depths) do first_hint(tenant) end
for _, tenant in ipairs(released) do first_hint(tenant) end
local recalled = recall()

stride.save()
save_holdings()
local contenders, look_again = redis.call('ZCARD', CONTENDERS), redis.call('ZRANGE', LIMITED, 0, 0, 'WITHSCORES')[2]
return answer {
  recalled = recalled, granted = granted, depths = answer(depths), contenders = contenders,
  backlog_began = was_idle and contenders > 0, retry_ms = look_again and look_again - now_ms,
}
