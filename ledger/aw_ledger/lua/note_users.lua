-- Notes that users have the session in their lists. See `Users.note`.
-- uses: users

for _, user in ipairs(args.users) do note_user(user, args.position, true) end
return {}
