local _, attachment_key, records_key = unpack(KEYS)

allow_when_full()
if redis.call('PEXPIRE', attachment_key, SESSION_LIFE) == 0 then return false end
list_records(records_key, SESSION_LIFE, attachment_key)
return redis.call('HGET', attachment_key, 'body')
