-- Finds the request that is to be recalled next in a session. See `Ledger.next_aside`.
-- uses: session records aside

local session = load_session()
if is_later_format(session.format) or not session.aside then return {} end
allow_when_full()
local gone = args.gone and find_aside(args.gone)
if gone then
  drop_aside(gone)
  local entry = session.queue[gone.dispatch]
  if entry and entry.position == gone.position and not holds_lease(session, gone.dispatch) then
    leave_queue(session, gone.dispatch)
  end
end
local hint = next_hint(session)
drop_aside(nil)
return answer {hint = hint}
