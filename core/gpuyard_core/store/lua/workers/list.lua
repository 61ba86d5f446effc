-- The known workers and the declared pools, as JSON.
return cjson.encode(list_workers())
