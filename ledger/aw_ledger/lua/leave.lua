local session_key, result_key, records_key = unpack(KEYS)
local token, dispatch, position, delivery, body, final, effects = unpack(ARGV)

local stored_final, stored_token, through = unpack(redis.call('HMGET', result_key, 'final', 'token', 'through'))
if stored_token == token then return 1 end
if stored_final == '1' or (through and position <= through) then return 0 end

local session, queue = load(session_key)
local at_work = (session.leased and session.holder == dispatch) or (session.unfinished and session.owner == dispatch)
if at_work or (queue[dispatch] and queue[dispatch].position ~= position) then return 0 end

store_result(result_key, RESULT_LIFE, body, position, delivery, final, effects, token)
list_records(records_key, RESULT_LIFE, result_key)
leave_queue(session_key, session, dispatch)
return 1
