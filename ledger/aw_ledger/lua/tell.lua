local run_id, body, heard = unpack(ARGV)

local run, requester = unpack(redis.call('HMGET', KEYS[1], 'run', 'requester'))
allow_when_full()
if run ~= run_id or not requester then return 0 end
if heard ~= '' then redis.call('HDEL', ROUTES, heard) end
tell(requester, run_id, body, false)
return 0
