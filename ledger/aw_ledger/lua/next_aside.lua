local session_key, gone = KEYS[1], ARGV[1]

local session, queue = load(session_key)
if session.newer or not session.aside then return {} end
allow_when_full()
local dropped = gone ~= '' and find_aside(gone)
if dropped then
  redis.call('ZREM', ASIDE, dropped.member)
  local entry = queue[dropped.dispatch]
  if entry and entry.position == gone and not (session.leased and session.holder == dropped.dispatch) then
    queue[dropped.dispatch] = nil
    leave_queue(session_key, session, dropped.dispatch)
  end
end
local found = next_aside(session, queue)
if redis.call('EXISTS', ASIDE) == 0 then redis.call('HDEL', session_key, 'aside') end
return found or {}
