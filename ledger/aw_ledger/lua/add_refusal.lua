-- Keeps the journal of a refused request until the record has it. See `Unrecorded.add_refusal`.
-- uses: session records unrecorded users

local session = read_hash(keys.session)
if is_later_format(session.format) or args.position < last_forget(session) then return {} end
redis.call('SET', keys.journal, args.events)  -- This fails if Redis is full, so that refusals can't fill it further.
owe_the_record(args.run_id, args.position, args.length, '')
if args.user ~= '' then note_user(args.user, args.position, true) end
return {}
