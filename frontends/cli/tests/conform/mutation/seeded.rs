//! The faults of asynchronous runtimes, which no change of one token gives.

/// A fault in `device.c`.
pub struct Seeded {
    pub name: String,
    /// The rule that must catch it.
    pub rule: &'static str,
    /// Each text of the source, and what takes its place.
    pub edits: Vec<(&'static str, String)>,
}

const RUN_COPY: &str =
    "if (work->kind == COPY) memcpy((void *)work->to, (void *)work->from, work->bytes);";
const RUN: &str = "static void run(const Work *work) {";
const APPEND: &str = "  append(find(context, stream), kept);";
const FIND: &str = "  return stream ? (Stream *)stream : context;";
const WAIT: &str =
    "    status = enqueue(context, stream, (Work){.kind = WAIT_FLAG, .flag = flags[i]});";
const WRITE: &str = "(Work){.kind = WRITE_FLAG, .flag = flags[i]}";
const MAP: &str = "  *device = (uint64_t)host;";

pub fn all() -> Vec<Seeded> {
    let mut all = Vec::new();
    let mut add = |name: &str, rule, edits: &[(&'static str, &str)]| {
        let edits = edits.iter().map(|&(old, new)| (old, new.replace('@', old)));
        all.push(Seeded {
            name: name.into(),
            rule,
            edits: edits.collect(),
        });
    };

    for queues in [2, 8, 64] {
        // Streams are dealt to the queues in turn, and the default stream has its own.
        let find = format!(
            "static Stream *queues[{queues}]; static int made; static pthread_mutex_t own;
             if (!stream) return context;
             Stream *it = (Stream *)stream;
             pthread_mutex_lock(&own);
             if (!it->queue) {{
               Stream **queue = &queues[made++ % {queues}];
               if (!*queue) stream_create(NULL, (AnycclStream *)queue);
               it->queue = *queue;
             }}
             pthread_mutex_unlock(&own);
             return it->queue;"
        );
        let edits = [
            ("  Work *first, *last;", "@ void *queue;"),
            (
                RUN,
                "static AnycclStatus stream_create(void *, AnycclStream *); @",
            ),
            (FIND, &find),
        ];
        add(&format!("{queues} hardware queues"), "bounds.5", &edits);
    }

    // Large copies go to an engine of their own, which is slow, and which only some work waits for.
    let engine = "static _Thread_local Work late; static _Thread_local pthread_t engine;
        static void *copy_late(void *opaque) {
          const Work *work = opaque;
          usleep(200000);
          return memcpy((void *)work->to, (void *)work->from, work->bytes);
        }
        static void join_engine(void) { if (late.bytes) pthread_join(engine, NULL); late.bytes = 0; }
        @";
    for (what, overtakes) in [
        ("a flag", "work->kind == WRITE_FLAG && !work->mark"),
        ("an event", "work->kind == WRITE_FLAG && work->mark"),
        ("a reduction", "work->kind == REDUCE"),
        (
            "a small copy",
            "work->kind == COPY && work->bytes < 1 << 20",
        ),
    ] {
        let run = format!(
            "if (!({overtakes})) join_engine();
             if (work->kind == COPY && work->bytes >= 1 << 20)
               late = *work, pthread_create(&engine, NULL, copy_late, &late);
             else @"
        );
        let synchronize = "enqueue(context, handle, (Work){.kind = WAIT_FLAG, .flag = {(uint64_t)&(uint64_t){0}}}); @";
        let edits = [
            (RUN, engine),
            (RUN_COPY, &run),
            ("  Stream *stream = find(context, handle);", synchronize),
        ];
        add(
            &format!("{what} overtakes a large copy"),
            "bounds.10",
            &edits,
        );
    }

    let skips = "if (*(_Atomic uint64_t *)flags[i].address < flags[i].value) @";
    add(
        "a flag that is reached at the call is not waited for",
        "bounds.2",
        &[(WAIT, skips)],
    );
    let backwards = "(Work){.kind = WRITE_FLAG, .flag = flags[count - 1 - i]}";
    add(
        "flags are stored last to first",
        "bounds.1",
        &[(WRITE, backwards)],
    );
    let backwards = WAIT.replace("[i]", "[count - 1 - i]");
    add(
        "flags are waited for last to first",
        "bounds.2",
        &[(WAIT, &backwards)],
    );
    let store = "if (work->kind == WRITE_FLAG) atomic_store";
    let raise = "if (work->kind == WRITE_FLAG && *flag < work->flag.value) atomic_store";
    add("a flag can only rise", "bounds.1", &[(store, raise)]);

    let pending = "static int pending(Stream *stream) {
          pthread_mutex_lock(&lock);
          int count = 0;
          for (Work *work = stream->first; work; work = work->next) count++;
          pthread_mutex_unlock(&lock);
          return count;
        } @";
    for (name, rule, depth, action) in [
        (
            "a stream blocks at 128 operations",
            "bounds.3",
            128,
            "usleep(100);",
        ),
        (
            "a stream fails at 1024 operations",
            "bounds.4",
            1024,
            "return no_memory();",
        ),
        (
            "a stream drops work at 1024 operations",
            "bounds.4",
            1024,
            "return ANYCCL_STATUS_OK;",
        ),
    ] {
        let append = format!("while (pending(find(context, stream)) >= {depth}) {action} @");
        add(name, rule, &[(RUN, pending), (APPEND, &append)]);
    }

    let limited =
        |most| format!("static atomic_int made; if (++made > {most}) return no_memory(); @");
    let event = "  *out = (AnycclEvent)calloc";
    add("there are 64 events", "bounds.6", &[(event, &limited(64))]);
    add(
        "there are 1024 allocations",
        "bounds.7",
        &[("  void *memory = mmap", &limited(1024))],
    );
    add(
        "there are 1024 mappings",
        "bounds.8",
        &[(MAP, &limited(1024))],
    );
    let leak = "if (work->kind == REDUCE) { void *volatile lost = malloc(24); } @";
    add(
        "each reduction leaks a little",
        "bounds.11",
        &[(RUN_COPY, leak)],
    );
    all
}
