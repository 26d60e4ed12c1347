local session_key, result_key, records_key = unpack(KEYS)
local token, dispatch, position, delivery, final, effects, plain, body = unpack(ARGV)

local stored_final, stored_token, through = unpack(redis.call('HMGET', result_key, 'final', 'token', 'through'))
if stored_token == token then return 1 end
if stored_final == '1' or (through and position <= through) then return 0 end

local session, queue = load(session_key)
if session.newer then return 0 end
local at_work = (session.leased and session.holder == dispatch) or (session.unfinished and session.owner == dispatch)
if at_work or (queue[dispatch] and queue[dispatch].position ~= position) then return 0 end
if position < session.forgotten and final ~= '1' then body = session.tombstone end

if not queue[dispatch] and final ~= '1' then  -- Fails if Redis is full, so that refusals can't fill it further.
  redis.call('HSETNX', result_key, 'format', FORMAT)
end
store_result(result_key, RESULT_LIFE, body, position, delivery, final, effects, plain, token)
list_records(records_key, RESULT_LIFE, result_key)
leave_queue(session_key, session, dispatch)
return 1
