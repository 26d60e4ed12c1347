-- Stores a run's last events, its result and its turn, closes or parks the run, and releases the lease.
-- See `Ledger.commit`.
-- uses: session records notices unrecorded users

local run, result = args.run, args.result
local lease, session = check_lease()
local requested = run.origin or run.position
local erased = requested < (session.forgotten or '')
local taken_over = args.hold == 'interrupted' and args.route_key and args.route_key == session.interrupter

local function report()
  return answer {
    erased = erased, taken_over = taken_over, cancel_requested = lease ~= 'lost' and session.cancel,
    has_set_aside = session.aside and redis.call('EXISTS', keys.session .. ':aside') == 1,
    has_notices = redis.call('EXISTS', OUTBOX) == 1,
  }
end

-- The session was forgotten while the run was at work. The run ends, and the tombstone stands in for all its text.
local function replace_with_tombstone()
  redis.call('UNLINK', keys.journal)
  set('erasing', 0)
  run.park, args.turn = '', nil
  if result then args.body, result.final = session.tombstone, result.effects end
  if args.outcome ~= '' or session.requester then args.outcome = session.tombstone end
  if args.hold == 'held' then args.hold = 'once' end
end

local function save_result(milliseconds)
  result.origin = run.origin
  store_result(keys.result, result, args.body, milliseconds)
  local hold = taken_over and 'told' or args.hold == 'interrupted' and 'once' or args.hold
  if hold ~= '' then redis.call('HSET', keys.result, 'hold', hold, 'route', args.route_key or '') end
end

local function add_turn()
  if (tonumber(redis.pcall('RPUSH', keys.history, args.turn)) or 0) > MAX_HISTORY then
    redis.call('LTRIM', keys.history, -MAX_HISTORY, -1)
    redis.call('HINCRBY', keys.session, 'trimmed', 1)
  end
end

local function make_requester_wait()
  set('requester', result.dispatch)
  redis.call('DEL', ROUTES)
  if args.route then redis.call('HSET', ROUTES, args.route_key, args.route) end
end

-- A park may outlast the session's usual lifetime. So must its attachments, and its requester's result.
local function keep_for_park(milliseconds, requester)
  for _, key in ipairs(redis.call('ZRANGE', keys.records, 0, -1)) do
    if is_attachment(key) or (requester and key == result_key(requester)) then keep_record(key, milliseconds) end
  end
  expire(ROUTES, milliseconds)
end

local function park(dispatch, milliseconds)
  if args.hold == 'held' then make_requester_wait() end
  keep_for_park(milliseconds, session.requester)
  close_run(dispatch)
  set('run', run.id, 'owner', dispatch, 'asked', run.position, 'progress', run.progress, 'park', run.park,
    'keep', digits(now_ms + milliseconds))
  if run.origin then set('origin', run.origin) end
  if session.cancel then set('cancel', session.cancel) end  -- So that no resume can begin a write
end

local function finish(dispatch)
  if session.requester then owe_response(session.requester, run.id, args.body or args.outcome, true) end
  if session.keep then keep_for_park(SESSION_MS) end
  close_run(dispatch)
end

local function save_shared_parts(milliseconds)
  if failed(redis.pcall('HLEN', SHARED)) then redis.call('DEL', SHARED) end
  for _, digest in ipairs(args.parts or {}) do redis.call('HSET', SHARED, digest, args[digest]) end
  keep_at_least(SHARED, milliseconds)
end

if lease == 'lost' and redis.call('HGET', keys.result, 'token') ~= args.token then return LEASE_LOST end
if lease == 'lost' or lease == 'released' then return report() end  -- A repeated call

allow_when_full()
if erased then replace_with_tombstone() end
local parks, dispatch = run.park ~= '', result and result.dispatch or ''
local session_ms = parks and SESSION_MS + args.park_ms or args.side and lifetime(session.keep) or SESSION_MS
local journal_ms = parks and session_ms or ENDED_RUN_MS

if not erased and not write_journal(journal_ms) then return JOURNAL_GAP end
if not erased then save_shared_parts(args.recording and UNRECORDED_MS or ENDED_RUN_MS) end
list_record(keys.journal, journal_ms)
if result then save_result(parks and session_ms or RESULT_MS) end
if args.lasting ~= '' then redis.call('HSET', RECORDED, args.lasting, run.id) end
if args.turn then add_turn() end
if args.recording then owe_the_record(run.id, requested, args.length, args.lasting) end
if not args.recording then redis.call('HDEL', RECORDED, '') end
if args.notice_id then post_notice(args.notice_id, args.notice, args.outcome) end

if parks then
  park(dispatch, session_ms)
elseif args.side then
  unset('q:' .. dispatch, 'heeded')
else
  finish(dispatch)
end
set('token', args.token, 'expires', 0)
expire(keys.session, session_ms)
expire(keys.history, session_ms)
expire(RECORDED, session_ms)
keep_users(session_ms)
if session.notes then expire(keys.session .. ':notes', session_ms) end
return report()
