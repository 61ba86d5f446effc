-- A worker that is stopping takes no more jobs.
-- Preludes: even_if_full
end_instance(args.instance, false)
