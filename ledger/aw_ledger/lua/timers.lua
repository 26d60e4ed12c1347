-- KEYS[1] starts each key. Each kind of timer has two:
--   :<kind>      those that are armed, by when they are due, in milliseconds by the replicas' clocks
--   :<kind>:out  those that a replica has, by when to give them to another

local base, ms, call = KEYS[1], math.floor(now / 1000), cjson.decode(ARGV[1])

local function outlive(key, lifetime)
  if redis.call('PTTL', key) < lifetime then redis.call('PEXPIRE', key, string.format('%d', lifetime)) end
end

local function each(timers, act)
  for _, timer in ipairs(timers or {}) do act(base .. ':' .. timer[1], timer[2], timer[3]) end
end

allow_when_full()
each(call.disarm, function(key, name) redis.call('ZREM', key, name) end)
each(call.done, function(key, name) redis.call('ZREM', key .. ':out', name) end)
each(call.arm, function(key, name, due)
  redis.call('ZADD', key, due, name)
  outlive(key, math.max(0, due - ms) + math.max(SESSION_LIFE, HINT_LIFE))
end)
local function hold(key, name, lapses)
  redis.call('ZADD', key .. ':out', lapses, name)
  outlive(key .. ':out', math.max(SESSION_LIFE, HINT_LIFE, 2 * LEASE))
end
each(call.held, function(key, name) hold(key, name, ms + LEASE) end)
each(call.returned, function(key, name) hold(key, name, 0) end)

local given = {}
each(call.wanted, function(key, count, horizon)
  local names = redis.call('ZRANGE', key .. ':out', 0, ms, 'BYSCORE', 'LIMIT', 0, count)
  for _, name in ipairs(redis.call('ZRANGE', key, 0, horizon, 'BYSCORE', 'LIMIT', 0, count - #names)) do
    redis.call('ZREM', key, name)
    names[#names + 1] = name
  end
  for _, name in ipairs(names) do hold(key, name, ms + LEASE) end
  given[#given + 1] = names
end)
return given
