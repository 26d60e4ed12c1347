-- Asks a session's run to cancel, or else cancels its first waiting request. See `Ledger.cancel`.
-- The cancel's own result key notes what it found, so that a redelivery or a duplicate cancels nothing else.
-- uses: session records aside

local session, own = load_session(), read_hash(keys.result)
local has_open_run = session.run and (session.progress > 0 or session.queue[session.owner])

local function note_target(run_id, park)
  own.park = park
  redis.call('HSET', keys.result, 'run', run_id, 'park', park)
  expire(keys.result, RESULT_MS)
end

-- Each copy of the dispatch that has been sent by now is to end `cancelled`, whenever it is delivered.
local function mark_cancelled(dispatch, position)
  local key = result_key(dispatch)
  if not failed(redis.pcall('HSET', key, 'cancelled', position > args.position and position or args.position)) then
    redis.call('HSETNX', key, 'why', args.why)
    keep_record(key, RESULT_MS)
  end
end

-- The first dispatch that was sent before the cancel, has yet to end, and has had no cancel of its own.
local function first_waiting()
  local first, first_position = nil, args.position
  local function consider(dispatch, position)
    if position >= first_position or position < session.forgotten then return end
    local result = try_to_read_hash(result_key(dispatch))
    if not answers(result, position) and position > (result.cancelled or '') then
      first, first_position = dispatch, position
    end
  end
  for dispatch, entry in pairs(session.queue) do consider(dispatch, entry.position) end
  for _, item in ipairs(session.aside and list_aside('-', 2 * MAX_WAITING) or {}) do
    if item.overflow then consider(item.dispatch, item.position) end
  end
  if args.unqueued then consider(args.unqueued.dispatch, args.unqueued.position) end
  return first
end

local function target_open_run()
  note_target(session.run, session.park or '')
  if not session.park then
    mark_cancelled(session.owner, session.asked)
  elseif session.expires > 0 and session.queue[session.holder or ''] and session.position < args.position then
    mark_cancelled(session.holder, session.position)  -- A side turn, which is to end even if its replica has died
  end
end

-- Whether the open run is the target, and otherwise the waiting dispatch that is.
local function choose_target()
  if args.only then return has_open_run and session.run == args.only end
  local run_is_earlier = has_open_run and session.asked < args.position
  local run_is_ending = session.cancel and not session.park
  local waiting = (not run_is_earlier or run_is_ending) and first_waiting()
  return run_is_earlier and not waiting, waiting
end

if is_later_format(session.format) then return LATER_FORMAT end
if own.final == '1' or (own.run and not (has_open_run and session.run == own.run)) then return answer {kind = 'ended'} end
allow_when_full()
if not own.run then
  local open_run, waiting = choose_target()
  if waiting then
    note_target('none', '')
    mark_cancelled(waiting, args.position)
    return answer {kind = 'ended'}
  end
  if not open_run then return answer {kind = 'nothing'} end
  target_open_run()
end
session.cancel = session.cancel or '1' .. args.why
set('cancel', session.cancel)
return answer {
  kind = 'requested', run = describe_run(session), leased = session.leased,
  holder_knows = session.heeded == session.token, first_park = own.park,
}
