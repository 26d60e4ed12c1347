allow_when_full()
if redis.call('HGET', KEYS[1], 'final') == '1' then return false end
if redis.call('HSETNX', KEYS[1], 'first', ARGV[1]) == 1 then redis.call('PEXPIRE', KEYS[1], RESULT_LIFE) end
return redis.call('HGET', KEYS[1], 'first')
