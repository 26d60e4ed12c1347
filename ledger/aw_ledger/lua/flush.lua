-- Adds events to a run's journal, and renews the lease. See `Ledger.flush`.
-- uses: session records

local run = args.run

-- Redis has lost the lease, so a forget or a cancel since then has found no holder to stop.
local function was_stopped_meanwhile(session)
  local cancelled = try_to_read_hash(result_key(args.dispatch)).cancelled or ''
  return (run.origin or run.position) < (session.forgotten or '') or args.position <= cancelled
end

local function restore_lease()
  set('format', FORMAT, 'token', args.token, 'holder', args.dispatch, 'position', args.position, 'delivery', args.delivery)
  save_entry(args.dispatch, {position = args.position, expires = lease_end(), crashes = 0, progress = 0})
end

local lease, session = check_lease()
if lease == 'lost' or lease == 'released' then return LEASE_LOST end
if lease == 'vacant' and was_stopped_meanwhile(session) then return LEASE_LOST end
if not write_journal(args.side and RESULT_MS or lifetime(session.keep)) then return JOURNAL_GAP end
if lease == 'vacant' then restore_lease() end

set('expires', digits(lease_end()))
if args.side then  -- The session's run stays the parked one.
  list_record(keys.journal, RESULT_MS)
else
  set('run', run.id, 'owner', args.dispatch, 'asked', run.position, 'progress', run.progress)
  if run.origin then set('origin', run.origin) end
  unset('park')
end
expire(keys.session, lifetime(session.keep))
return signals(lease, session)
