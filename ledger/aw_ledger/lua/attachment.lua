local session_key, attachment_key, records_key = unpack(KEYS)

allow_when_full()
local lifetime = life(redis.call('HGET', session_key, 'keep'))
if redis.call('PEXPIRE', attachment_key, lifetime) == 0 then return false end
list_records(records_key, lifetime, attachment_key)
return redis.call('HGET', attachment_key, 'body')
