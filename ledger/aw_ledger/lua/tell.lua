local run_id, body = unpack(ARGV)

local run, requester = unpack(redis.call('HMGET', KEYS[1], 'run', 'requester'))
allow_when_full()
if run == run_id and requester then tell(requester, run_id, body, false) end
return 0
