std = "luajit"
max_line_length = 120
files["src/envoy"] = { globals = { "envoy_on_request", "envoy_on_response" } }
files["src/store"] = { read_globals = { "redis", "struct", "KEYS", "ARGV" } }
files["src/envoy/cache.lua"] = { read_globals = { "leases" } }
