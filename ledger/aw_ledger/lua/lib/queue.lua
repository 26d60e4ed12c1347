-- A session's queue, as the dispatch in `args` finds it.

local function count_waiting(session)
  local count = 0
  for dispatch in pairs(session.queue) do
    if not holds_lease(session, dispatch) then count = count + 1 end
  end
  return count
end

-- The dispatch's entry, renewed. Copies of a dispatch share one entry, at the position of the earliest.
local function renewed_entry(session)
  local entry = session.queue[args.dispatch] or {position = args.position, expires = 0, crashes = 0, progress = 0}
  if args.position < entry.position or entry.position < session.forgotten then entry.position = args.position end
  entry.expires = math.max(entry.expires, lease_end())
  return entry
end

-- How many dispatches go before the entry. An orphan doesn't count, and is dropped: its entry lapsed so long ago
-- that the stream would have delivered its message again, and the caller would have seen that.
local function count_ahead(session, entry)
  local ack_wait, grace_ms = args.ack_wait_ms * 1000, args.ack_wait_ms + LEASE_MS
  local caught_up_at = now - args.behind_ms * 1000
  local ahead, last_lapse, orphans = 0, 0, {}
  for dispatch, other in pairs(session.queue) do
    if dispatch ~= args.dispatch and (other.position < entry.position or owns_unfinished_run(session, dispatch)) then
      local lapsed = math.max(other.expires, dispatch == session.holder and session.expires or 0)
      ahead = ahead + 1
      if lapsed + ack_wait <= now then last_lapse = math.max(last_lapse, lapsed) end
      if caught_up_at >= lapsed + grace_ms * 1000 and args.redis_healthy_ms >= grace_ms then
        orphans[#orphans + 1] = dispatch
      end
    end
  end
  if last_lapse == 0 or not is_gone(session, last_lapse) then return ahead end
  for _, dispatch in ipairs(orphans) do unset('q:' .. dispatch) end
  return ahead - #orphans
end

local function is_behind_aside(session, entry)
  local horizon = now_ms - args.behind_ms - args.ack_wait_ms - 2 * LEASE_MS
  local first = session.aside and first_aside(args.position, horizon)
  return first and first.position <= entry.position
end

-- Whether another replica has the lease, or may have: a lease can lapse only because Redis was away. There is no
-- such doubt if the holder's own message has come again, since its heartbeats to NATS have then stopped too.
local function is_lease_taken(session)
  if session.leased or session.expires == 0 or session.token == args.token then return session.leased end
  if session.position == args.position then return args.redis_healthy_ms < LEASE_MS end
  return not is_gone(session, session.expires)
end

-- Asks all earlier turns to end. Returns the id of the run that is at work, if there is one.
local function interrupt_earlier_turns(session)
  if not next(session.queue) or args.position <= session.interrupt then return nil end
  session.interrupt = args.position
  set('interrupt', args.position, 'interrupter', args.route_key)
  return session.leased and session.run
end

-- Makes the dispatch the holder. Its crashes are counted from when the run last made progress.
local function take_lease(session, entry)
  if session.progress ~= entry.progress then entry.crashes, entry.progress = 0, session.progress end
  if session.expires > 0 and session.holder == args.dispatch and session.token ~= args.token then
    entry.crashes = entry.crashes + 1
  end
  if session.interrupt ~= '' and not owns_unfinished_run(session, args.dispatch) then
    session.spared = args.role == 'resumes' and session.interrupt or ''
    set('spared', session.spared)
  end
  session.position = args.position
  set('format', FORMAT, 'scope', args.scope, 'token', args.token, 'expires', digits(lease_end()),
    'holder', args.dispatch, 'position', args.position, 'delivery', args.delivery)
  save_entry(args.dispatch, entry)
end
