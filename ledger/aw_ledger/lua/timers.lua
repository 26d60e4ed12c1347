-- Arms, disarms and gives out timers. See `TimerChanges` in `timers.py`. Each lane of timers has two sorted sets:
--   :<lane>       the timers that are armed, by when they are due, in milliseconds by the replicas' clocks
--   :<lane>:out   the timers that a replica has, by when to give them to another

local function armed(lane) return keys.timers .. ':' .. lane end
local function given_out(lane) return keys.timers .. ':' .. lane .. ':out' end

local function arm(lane, name, due)
  redis.call('ZADD', armed(lane), digits(due), name)
  keep_at_least(armed(lane), math.max(0, due - now_ms) + math.max(SESSION_MS, HINT_MS))
end

local function give_out(lane, name, until_ms)
  redis.call('ZADD', given_out(lane), digits(until_ms), name)
  keep_at_least(given_out(lane), math.max(SESSION_MS, HINT_MS, 2 * LEASE_MS))
end

-- Timers whose replica has fallen silent come first.
local function take_due(lane, most, due_by)
  local names = redis.call('ZRANGE', given_out(lane), 0, digits(now_ms), 'BYSCORE', 'LIMIT', 0, most)
  for _, name in ipairs(redis.call('ZRANGE', armed(lane), 0, digits(due_by), 'BYSCORE', 'LIMIT', 0, most - #names)) do
    redis.call('ZREM', armed(lane), name)
    names[#names + 1] = name
  end
  for _, name in ipairs(names) do give_out(lane, name, now_ms + LEASE_MS) end
  return names
end

allow_when_full()
for _, timer in ipairs(args.disarm) do redis.call('ZREM', armed(timer.lane), timer.name) end
for _, timer in ipairs(args.done) do redis.call('ZREM', given_out(timer.lane), timer.name) end
for _, timer in ipairs(args.arm) do arm(timer.lane, timer.name, timer.due) end
for _, timer in ipairs(args.held) do give_out(timer.lane, timer.name, now_ms + LEASE_MS) end
for _, timer in ipairs(args.returned) do give_out(timer.lane, timer.name, 0) end
local given = {}
for i, wanted in ipairs(args.wanted) do given[i] = take_due(wanted.lane, wanted.most, wanted.due_by) end
return answer {given = given}
