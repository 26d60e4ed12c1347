-- See `Notebook.erase_facts`.
-- uses: facts

allow_when_full()
local owner = read_hash(keys.owner)
local erased = owner.forgotten == args.position and tonumber(owner.erased) or 0
for _, fact in ipairs(facts_newest_first()) do
  if fact.position < args.position then erased = erased + redis.call('HDEL', keys.facts, fact.text) end
end
if args.position >= (owner.forgotten or '') then
  redis.call('HSET', keys.owner, 'forgotten', args.position, 'erased', erased)
end
expire(keys.owner, FORGET_MS)
return answer {erased = erased}
