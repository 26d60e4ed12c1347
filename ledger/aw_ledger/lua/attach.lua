local session_key, attachment_key, records_key = unpack(KEYS)
local position, data = unpack(ARGV)

local forgotten, keep = unpack(redis.call('HMGET', session_key, 'forgotten', 'keep'))
if position < (forgotten or '') then return 0 end
local latest = redis.call('HGET', attachment_key, 'position') or ''
-- In `body`, which a forget by a release that knows no attachments overwrites.
redis.call('HSET', attachment_key, 'body', data, 'position', latest > position and latest or position)
redis.call('PEXPIRE', attachment_key, life(keep))
list_records(records_key, life(keep), attachment_key)
return 0
