-- After these three come scores and labels, as a JSON array.
-- The first write needs no memory, so a full Redis allows the rest.
local key, oldest, most, lifetime = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]

if failed(redis.pcall('ZREMRANGEBYSCORE', key, 0, oldest)) then redis.call('DEL', key) end
redis.call('ZADD', key, unpack(cjson.decode(ARGV[4])))
if most > 0 then redis.call('ZREMRANGEBYRANK', key, 0, -most - 1) end
redis.call('PEXPIRE', key, lifetime)
