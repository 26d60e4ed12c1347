-- Gives up a lease, and leaves the run as it is. See `Ledger.release`.
-- uses: session

local lease = check_lease()
if lease == 'lost' then return LEASE_LOST end
if lease ~= 'held' then return {} end

allow_when_full()
local session = load_session()
local entry = args.keep_place and session.queue[args.dispatch]
if entry then
  entry.expires = math.max(entry.expires, lease_end())
  save_entry(args.dispatch, entry)
else
  leave_queue(session, args.dispatch, true)
end
set('expires', 0)
return {}
