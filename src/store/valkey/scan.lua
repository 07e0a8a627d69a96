-- Returns the next cursor, and a page of records with their details.
-- KEYS: meta, log, records, details. ARGV: a cursor.
local cursor, fields = unpack(redis.call("HSCAN", KEYS[3], ARGV[1], "COUNT", 1000))
local page = {}
for at = 1, #fields, 2 do
  page[#page + 1] = { fields[at], fields[at + 1], redis.call("HGET", KEYS[4], fields[at]) or "" }
end
return { cursor, page }
