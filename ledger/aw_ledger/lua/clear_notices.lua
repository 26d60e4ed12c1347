-- Deletes notices that have been sent. See `Notices.clear`.
-- uses: session records notices

for _, id in ipairs(args.ids) do redis.call('HDEL', OUTBOX, 'd:' .. id, 'b:' .. id, 'c:' .. id) end
return {}
