-- Notes that the record is ahead of a session. See `Unrecorded.fall_behind`.
-- uses: session unrecorded

allow_when_full()
redis.call('HDEL', RECORDED, '')
local session = load_session()
if not args.run_id or session.run ~= args.run_id then return {} end
if session.leased and session.token ~= args.token then return answer {at_work = true} end
for _, key in ipairs {':journal:' .. session.run, ':routes'} do redis.call('UNLINK', keys.session .. key) end
redis.call('HDEL', UNRECORDED, session.run)
unset('requester')
close_run(session.owner)
set('token', '-', 'expires', 0)
return {}
