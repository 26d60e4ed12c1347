-- Gives a dispatch its stored result, or a place in its session's queue, or the lease. See `Ledger.begin`.
-- uses: session records notices aside queue unrecorded users

local dispatch, position = args.dispatch, args.position
local result = read_hash(keys.result)
local was_aside = (args.recalled or args.delivery > 1) and find_aside(position)

local function waiting_since()
  return was_aside and was_aside.since or args.waiting_since
end

local function stored_result()
  local was_waiting = waiting_since() and result.at and waiting_since() <= tonumber(result.at)
  if not (result.body and (answers(result, position) or was_waiting)) then return nil end
  if position == result.position and args.delivery < tonumber(result.delivery) then return {kind = 'stale'} end
  if not answers(result, position) then  -- Should this message be delivered again, it is to get the same.
    allow_when_full()
    redis.call('HSET', keys.result, 'through', position)
  end
  return {
    kind = 'stored', body = result.body, position = result.position, plain = result.plain == '1',
    hold = result.hold, at = result.at, route_key = result.route, origin = result.origin,
  }
end

-- A long history is left for a call of its own, and only its size is given.
local function claim(session, entry)
  local history, size = redis.pcall('LRANGE', keys.history, -args.turns, -1), 0
  for _, turn in ipairs(history) do size = size + #turn end
  return {
    kind = 'claim', run = describe_run(session), crashes = entry.crashes, interrupted = is_interrupted(session),
    in_step = is_in_step(), earlier_run = redis.call('HGET', RECORDED, dispatch), users_due = users_due(args.user),
    history = (failed(history) or size > MAX_INLINE) and size or history,
  }
end

-- For a message that another delivery has, or that was sent before a forget.
local function refusal(session)
  if session.position == position and session.token ~= args.token then
    if args.delivery < tonumber(session.delivery) then return {kind = 'stale'} end
    if session.leased then return {kind = 'held', microseconds = session.expires - now} end
  end
  if position >= session.forgotten or owns_unfinished_run(session, dispatch) then return nil end
  local entry = session.queue[dispatch]
  if entry and entry.position < session.forgotten and not holds_lease(session, dispatch) then
    leave_queue(session, dispatch)
  end
  return {kind = 'forgotten'}
end

local function is_cancelled_before_start(session)
  return session.progress == 0 and position <= (result.cancelled or '')
end

local function open_run(session)
  if is_cancelled_before_start(session) then
    session.cancel = '1' .. (result.why or '')
    set('cancel', session.cancel)
  elseif session.cancel and session.owner ~= dispatch then
    session.cancel = nil
    unset('cancel')
  end
  session.run, session.owner, session.asked, session.origin = args.run_id, dispatch, position, args.origin
  set('run', args.run_id, 'owner', dispatch, 'asked', position, 'user', args.user)
  if args.origin then set('origin', args.origin) else unset('origin') end
end

-- Where the dispatch stands in the queue. `overflow` says that the queue has no room for an entry of its own.
local function find_place(session, lease_taken)
  local resuming, is_new = owns_unfinished_run(session, dispatch), not session.queue[dispatch]
  local place = {
    joined = is_new and not (was_aside or resuming or result.queued),
    overflow = is_new and not resuming and count_waiting(session) >= MAX_WAITING,
    recovers = resuming or (session.holder == dispatch and session.position == position),
    ahead = 0,
  }
  if place.overflow and place.joined and args.mode ~= 'aside' and not (session.aside and first_aside('', 0)) then
    return nil
  end
  place.entry = renewed_entry(session)
  if was_aside then keep_until_due(place.entry, was_aside) end
  -- The answer to this message will be taken for the answer to any that was waiting on the same route.
  if session.requester and args.route_key ~= '' then redis.pcall('HDEL', ROUTES, args.route_key) end
  if not resuming then
    place.interrupted = args.role == 'interrupts' and place.entry.position == position and interrupt_earlier_turns(session)
    place.ahead = count_ahead(session, place.entry)
    place.behind_aside = is_behind_aside(session, place.entry)
  end
  place.ready = place.ahead == 0 and not place.behind_aside and not lease_taken
  return place
end

local function wait(session, place)
  if not (place.overflow and place.behind_aside) then save_entry(dispatch, place.entry) end
  return {
    kind = 'wait', ready = place.ready, ahead = math.max(place.ahead, place.behind_aside and 1 or 0),
    since = waiting_since() or now, joined = place.joined, behind_aside = place.behind_aside,
    recovers = place.recovers, interrupted = place.interrupted,
  }
end

local function wait_aside(session, place)
  -- With no queue entry, this mark is how its duplicates are known. A cancel's mark must last as long.
  if place.overflow and not result.queued then redis.call('HSET', keys.result, 'queued', position) end
  if place.overflow or result.cancelled then keep_at_least(keys.result, HINT_MS) end
  session.queue[dispatch] = not place.overflow and place.entry or nil
  local aside = args.aside
  local item = {
    member = was_aside and was_aside.member, position = position, dispatch = dispatch, overflow = place.overflow,
    latest = now_ms + aside.latest_ms, since = waiting_since() or now, reference = aside.reference,
    kind = place.recovers and aside.kind == 'turn' and 'exempt' or aside.kind,
  }
  -- The replica that has the request ahead may be dead, and would then never list this one. So it comes back soon.
  local delay = (place.ready or place.behind_aside) and aside.delay_ms or math.min(aside.delay_ms, args.ack_wait_ms)
  return {kind = 'aside', hints = set_aside(session, item, delay, not place.ready)}
end

local function take_or_wait(session, place)
  -- A cancelled dispatch runs nothing, so it needs no slot.
  local takes = args.mode == 'take' or args.mode == 'own_run_only'
    or (is_cancelled_before_start(session) and place.entry.crashes == 0)
  if not (place.ready and takes) then return (args.mode == 'aside' and wait_aside or wait)(session, place) end
  take_lease(session, place.entry)
  if session.progress == 0 then open_run(session) end
  return claim(session, place.entry)
end

local function admit(session)
  local entry = session.queue[dispatch]
  if session.token == args.token and session.leased and entry then return claim(session, entry) end  -- A repeated call
  local refused = refusal(session)
  if refused then return refused end
  local lease_taken = is_lease_taken(session) or (tonumber(session.reserved) or 0) > now
  local resuming = owns_unfinished_run(session, dispatch)
  if args.mode == 'own_run_only' and (lease_taken or not resuming) then
    return resuming and session.position == position and {kind = 'held', microseconds = 0} or {kind = 'nothing'}
  end
  local place = find_place(session, lease_taken)
  if not place then return {kind = 'full'} end
  local outcome = take_or_wait(session, place)
  if args.user ~= '' then note_user(args.user, position, outcome.kind == 'claim') end
  if args.user == '' and args.role ~= 'resumes' and args.role ~= 'staff' then set('anonymous', 1) end
  expire(keys.session, lifetime(session.keep))
  return outcome
end

if args.recalled and not was_aside then return answer {kind = 'stale'} end
if is_later_format(result.format) then return LATER_FORMAT end
local outcome = stored_result()
if not outcome then
  local session = load_session()
  if is_later_format(session.format) then return LATER_FORMAT end
  was_aside = was_aside or (session.aside and find_aside(position))
  outcome = admit(session)
end
-- The message is in a replica's hands again. This comes last, since a full Redis is to refuse the first write.
if was_aside and outcome.kind ~= 'aside' and outcome.kind ~= 'stale' then drop_aside(was_aside) end
return answer(outcome)
