local run_id, body, heard, token = unpack(ARGV)

local run, requester, holder = unpack(redis.call('HMGET', KEYS[1], 'run', 'requester', 'token'))
if token ~= '' and holder ~= token then return 'lost' end
allow_when_full()
if run ~= run_id or not requester then return 0 end
if heard ~= '' then redis.call('HDEL', ROUTES, heard) end
tell(requester, run_id, body, false)
return 0
