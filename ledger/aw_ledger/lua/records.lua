-- Names a session's records of one kind, leaving out those that have expired. See `Scripts.records`.

local names = {}
for _, key in ipairs(redis.call('ZRANGE', keys.records, 0, -1)) do
  local name = string.match(key, '}:' .. args.kind .. ':(.*)')
  if name and redis.call('EXISTS', key) == 1 then names[#names + 1] = name end
end
return answer {names = names}
