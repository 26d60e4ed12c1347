local session_key, result_key, records_key = unpack(KEYS)
local token, dispatch, position, delivery, body, final = unpack(ARGV)

local stored_final, stored_token = unpack(redis.call('HMGET', result_key, 'final', 'token'))
if stored_token == token then return 1 end

local session, queue = load(session_key)
local at_work = (session.leased and session.holder == dispatch) or (session.unfinished and session.owner == dispatch)
if at_work or stored_final == '1' or (queue[dispatch] and queue[dispatch].position ~= position) then return 0 end

store_result(result_key, RESULT_LIFE, body, position, delivery, final, token)
list_records(records_key, RESULT_LIFE, result_key)
redis.call('HDEL', session_key, 'q:' .. dispatch)
return 1
