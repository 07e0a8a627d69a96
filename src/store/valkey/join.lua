-- Makes the store if there is none, and marks a place in its log.
-- KEYS: meta, log, records, details.
-- ARGV: format, hash key, when that key was made, "1" if the caller has sessions under it.
local format, key, born = unpack(redis.call("HMGET", KEYS[1], "format", "key", "born"))
if format and not (tonumber(format) and tonumber(format) <= tonumber(ARGV[1])) then
  return { format, "", 0, 0, "", "" }
end
if not (format and key and tonumber(born)) and redis.call("EXISTS", KEYS[1], KEYS[3]) > 0 then
  return { "", "", 0, 0, "", "" }
end

-- A new replica may have got to an emptied store first. The older table has the sessions, so its key wins.
local made = not format or (ARGV[4] == "1" and key ~= ARGV[2] and tonumber(ARGV[3]) < tonumber(born))
if made then
  key, born = ARGV[2], ARGV[3]
  redis.call("UNLINK", KEYS[2], KEYS[3], KEYS[4])
  redis.call("HSET", KEYS[1], "format", ARGV[1], "key", key, "born", born)
end
-- A store that is out of memory takes a write only after one that may free some.
redis.call("XTRIM", KEYS[2], "MINID", 0)
local last = redis.call("XADD", KEYS[2], "*", "", "")
local first = redis.call("XRANGE", KEYS[2], "-", "+", "COUNT", 1)[1][1]
return { made and ARGV[1] or format, key, born, made and 1 or 0, first, last }
