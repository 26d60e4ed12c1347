-- Makes a session a customer's, unless anyone else has used it. See `Users.claim`.
-- uses: session users

local users = read_users()
for user in pairs(users) do
  if user ~= args.user then return {} end
end
local session = read_hash(keys.session)
local is_in_use = session.run or redis.call('EXISTS', keys.session .. ':history') == 1
if session.anonymous or (is_in_use and not users[args.user] and not args.is_known) then return {} end
note_user(args.user, args.position, false)
return answer {claimed = true}
