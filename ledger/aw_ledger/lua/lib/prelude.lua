-- The start of every script, after the constants of `limits.py`. It gives the script `keys` and `args`, by name.
-- Small arguments come as one JSON object. Each one that is bytes follows it, after its name.

local args, keys = cjson.decode(ARGV[1]), {}
for i = 2, #ARGV, 2 do args[ARGV[i]] = ARGV[i + 1] end
for i, name in ipairs(args.key_names) do keys[name] = KEYS[i] end

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]  -- In microseconds, as the times of leases and queue entries are
local now_ms = math.floor(now / 1000)

-- A script's answer: the fields by name, leaving out those that are false. True becomes 1.
local function answer(fields)
  local flat = {}
  for name, value in pairs(fields) do
    if value then flat[#flat + 1], flat[#flat + 2] = name, value end
  end
  return flat
end

local LEASE_LOST, JOURNAL_GAP, LATER_FORMAT = {'error', 'lost'}, {'error', 'gap'}, {'error', 'later'}

-- Some servers would write a large number with an exponent.
local function digits(number)
  return string.format('%d', number)
end

local function flag(condition)
  return condition and '1' or '0'
end

local function expire(key, milliseconds)
  return redis.call('PEXPIRE', key, digits(milliseconds)) == 1
end

local function keep_at_least(key, milliseconds)
  if redis.call('PTTL', key) < milliseconds then expire(key, milliseconds) end
end

local function failed(reply)
  return type(reply) == 'table' and reply.err
end

local function by_name(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function read_hash(key)
  return by_name(redis.call('HGETALL', key))
end

-- A key that holds something else than a hash reads as empty.
local function try_to_read_hash(key)
  return by_name(redis.pcall('HGETALL', key))
end

-- A full Redis refuses a script's first write if that needs memory, but no later write. So a script that ends
-- work, or erases it, begins with a write that needs none.
local function allow_when_full()
  redis.call('DEL', KEYS[1] .. ':mark')
end
