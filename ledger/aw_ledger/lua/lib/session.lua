-- A session is one hash. Its fields:
--   format
--   token, expires               the last lease; `expires` is 0 once that has been released
--   holder, position, delivery   the dispatch, message and delivery that took the lease
--   run, owner, asked            the open run, its dispatch, and the position of that dispatch's message
--   origin                       where the run was first requested, if its dispatch is a resume or a retry
--   user                         whose message began the run
--   progress, park               how far the run's journal has got, and the id of its park
--   cancel                       1 if the run is to be cancelled, followed by any words on who asked
--   heeded                       the token of a holder that has seen `cancel`
--   interrupt, interrupter       turns from before this position are to end; the route of the message that asked
--   spared                       an `interrupt` that doesn't apply to the holder, a resume that was only waiting then
--   noticed                      when a lease or a queue entry was last found to have lapsed
--   forgotten, tombstone         a request from before this position is answered with this body
--   erased, erasing              that forget found something to erase; it is waiting for a holder to stop
--   unlisted                     the list of the session's records was damaged, so it lacks some
--   aside, hurry                 the session has requests set aside; the position of a resume among them
--   requester                    the dispatch that is owed the open run's outcome: see `notices.lua`
--   keep                         a parked run's keys last until then, in milliseconds
--   reserved                     no lease is given until then, since a user's turns are being erased
--   anonymous                    the session has had a message that named no user
--   scope                        the tenant and env
--   trimmed                      how many turns the history has dropped
--   notes                        the session has notes, which each commit keeps from expiring
--   q:<dispatch>                 a queue entry: "position expires crashes progress"

local function is_later_format(format)
  return (tonumber(format) or 0) > FORMAT
end

local function read_entry(stored)
  local position, expires, crashes, progress = string.match(stored, '(%S+) (%d+) (%d+) (%d+)')
  return position and {
    position = position, expires = tonumber(expires), crashes = tonumber(crashes), progress = tonumber(progress),
  }
end

-- The session's fields, with `queue` by dispatch. Raises an error if they are damaged.
local function load_session()
  local session = {queue = {}}
  for name, value in pairs(read_hash(keys.session)) do
    if string.sub(name, 1, 2) == 'q:' then
      session.queue[string.sub(name, 3)] = assert(read_entry(value), 'a queue entry is damaged')
    else
      session[name] = value
    end
  end
  session.expires, session.progress = tonumber(session.expires) or 0, tonumber(session.progress) or 0
  session.forgotten, session.interrupt = session.forgotten or '', session.interrupt or ''
  assert(not session.run or (session.owner and session.asked), 'the open run is damaged')
  assert(session.run or session.progress == 0, 'the open run is damaged')
  session.leased = session.expires > now
  session.unfinished = session.progress > 0 and not session.park
  return session
end

local function set(...)
  redis.call('HSET', keys.session, ...)
end

local function unset(...)
  redis.call('HDEL', keys.session, ...)
end

local function save_entry(dispatch, entry)
  set('q:' .. dispatch, string.format('%s %d %d %d', entry.position, entry.expires, entry.crashes, entry.progress))
end

-- How long the session's keys are to last from now, in milliseconds. `keep` is the session's field.
local function lifetime(keep)
  return math.max(SESSION_MS, (tonumber(keep) or 0) - now_ms)
end

local function describe_run(session)
  return session.run and answer {
    id = session.run, dispatch = session.owner, position = session.asked, origin = session.origin,
    park = session.park, progress = session.progress, cancel = session.cancel,
  }
end

-- Whether a forget at this position covers the open run. See `Run.requested`.
local function run_precedes(session, position)
  return session.run and (session.origin or session.asked) < position
end

local function holds_lease(session, dispatch)
  return session.leased and session.holder == dispatch
end

local function owns_unfinished_run(session, dispatch)
  return session.unfinished and session.owner == dispatch
end

local function lease_end()
  return now + LEASE_MS * 1000
end

-- Whether a replica whose lease or queue entry ran out at `lapsed` can be taken for dead. Redis itself may have been
-- away, so the replica gets a lease's time to renew, from when the lapse was first noticed.
local function is_gone(session, lapsed)
  if lapsed > now then return false end
  if (tonumber(session.noticed) or 0) < lapsed then
    session.noticed = now
    set('noticed', digits(now))
  end
  return now >= session.noticed + LEASE_MS * 1000 and args.redis_healthy_ms >= LEASE_MS
end

-- A run with no journal goes with its dispatch. A holder that has stalled on that run is fenced, unless `releasing`.
local function leave_queue(session, dispatch, releasing)
  session.queue[dispatch] = nil
  unset('q:' .. dispatch)
  if session.owner ~= dispatch or session.progress > 0 then return end
  unset('run', 'owner', 'asked', 'origin', 'cancel')
  if session.expires > 0 and session.holder == dispatch and not releasing then set('token', '-', 'expires', 0) end
end

local function close_run(dispatch)
  unset('q:' .. dispatch, 'run', 'owner', 'asked', 'origin', 'progress', 'park', 'cancel', 'heeded', 'keep')
end

local function is_interrupted(session)
  return session.position and session.position < (session.interrupt or '') and session.interrupt ~= session.spared
end

-- How the lease stands for `args.token`, and the session's fields as they are stored.
--   held, released   the token took the last lease, which may have run out
--   lost             another token has taken the lease since
--   vacant           nobody has ever taken it, so Redis has lost the session's data
local function check_lease()
  local session = read_hash(keys.session)
  if not session.token then return 'vacant', session end
  return session.token ~= args.token and 'lost' or session.expires == '0' and 'released' or 'held', session
end

-- What a holder has been asked to do.
local function signals(lease, session)
  return lease == 'vacant' and {} or answer {cancel = session.cancel, interrupted = is_interrupted(session)}
end
