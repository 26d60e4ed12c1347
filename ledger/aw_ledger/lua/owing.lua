-- Keeps the list of sessions that owe the record something, and shares them out. See `Unrecorded.exchange`.
--   :waiting   each session, by when it began to owe, in milliseconds
--   :taken     "since session" for each that a replica is recording, by when to give it to another

local WAITING, TAKEN = keys.owing .. ':waiting', keys.owing .. ':taken'

local function wait(session, since)
  local before = tonumber(redis.call('ZSCORE', WAITING, session))
  if not before or since < before then redis.call('ZADD', WAITING, digits(since), session) end
end

local function give_back(taken)
  local since, session = string.match(taken, '(%d+) (.*)')
  redis.call('ZREM', TAKEN, taken)
  wait(session, tonumber(since))
end

local function take(most)
  local found, taken = redis.call('ZRANGE', WAITING, 0, most - 1, 'WITHSCORES'), {}
  for i = 1, #found, 2 do
    taken[#taken + 1] = digits(tonumber(found[i + 1])) .. ' ' .. found[i]
    redis.call('ZREM', WAITING, found[i])
    redis.call('ZADD', TAKEN, digits(now_ms + args.hold_ms), taken[#taken])
  end
  return taken
end

local function oldest()
  local since = tonumber(redis.call('ZRANGE', WAITING, 0, 0, 'WITHSCORES')[2]) or now_ms
  for _, taken in ipairs(redis.call('ZRANGE', TAKEN, 0, -1)) do
    since = math.min(since, tonumber(string.match(taken, '%d+')))
  end
  return since
end

allow_when_full()
for _, session in ipairs(args.add) do wait(session, now_ms) end
for _, taken in ipairs(args.done) do redis.call('ZREM', TAKEN, taken) end
for _, taken in ipairs(args.returned) do give_back(taken) end
expire(WAITING, UNRECORDED_MS)
if not args.wanted then return {} end

for _, taken in ipairs(redis.call('ZRANGE', TAKEN, 0, digits(now_ms), 'BYSCORE')) do give_back(taken) end
local taken = args.wanted > 0 and take(args.wanted) or {}
for _, key in ipairs {WAITING, TAKEN} do expire(key, UNRECORDED_MS) end
return answer {
  taken = taken, count = redis.call('ZCARD', WAITING) + redis.call('ZCARD', TAKEN), lag_ms = now_ms - oldest(),
}
