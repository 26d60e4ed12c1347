-- Extends a lease. See `Ledger.renew`.
-- uses: session

local lease, session = check_lease()
if lease == 'lost' then return LEASE_LOST end
if lease == 'held' then
  allow_when_full()
  set('expires', digits(lease_end()))
  if args.saw_cancel then set('heeded', args.token) end
end
return signals(lease, session)
