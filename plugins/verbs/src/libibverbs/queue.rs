use std::ffi::CStr;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys as sys;
use sys::ibv_qp_attr_mask as Mask;
use sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use sys::{ibv_access_flags as Access, ibv_send_flags as Flags, ibv_wr_opcode as opcode};

use super::{Domain, Owned, check};
use crate::adapter::{Done, Ece, Queue, Request, Route, Span, Verb};

/// Enough for a note, and for the payload that the core keeps in a slot.
const INLINE_BYTES: u32 = 128;
/// How many completions one call fetches.
const BATCH: usize = 16;

pub(super) struct Pair {
    pair: Owned<sys::ibv_qp>,
    completions: Owned<sys::ibv_cq>,
    domain: Arc<Domain>,
    port: u8,
    inline_bytes: u32,
    /// Room for `post`.
    list: Vec<(sys::ibv_send_wr, sys::ibv_sge)>,
    /// Room for `poll`.
    batch: [sys::ibv_wc; BATCH],
}

// SAFETY: the pointers in `list` have a meaning only during `post`.
unsafe impl Send for Pair {}

impl Pair {
    pub fn new(
        domain: Arc<Domain>,
        port: u8,
        pkey: u16,
        requests: u32,
        receives: u32,
    ) -> io::Result<Self> {
        let context = domain.context.get();
        let entries = (requests + receives) as _;
        // SAFETY: the context is open.
        let completions = unsafe {
            let queue = sys::ibv_create_cq(context, entries, null_mut(), null_mut(), 0);
            Owned::new(queue, sys::ibv_destroy_cq)
        }?;
        let create = |inline_bytes| {
            let mut attributes = sys::ibv_qp_init_attr {
                send_cq: completions.get(),
                recv_cq: completions.get(),
                cap: sys::ibv_qp_cap {
                    max_send_wr: requests,
                    max_recv_wr: receives,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline_bytes,
                },
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the domain and the completion queue are live, and will outlive the pair.
            let pair = unsafe {
                let pair = sys::ibv_create_qp(domain.domain.get(), &mut attributes);
                Owned::new(pair, sys::ibv_destroy_qp)
            };
            pair.map(|pair| (pair, inline_bytes))
        };
        // A device's inline limit cannot be asked for, only tried.
        let created = create(INLINE_BYTES).or_else(|_| create(INLINE_BYTES / 2));
        let (pair, inline_bytes) = created.or_else(|_| create(0))?;
        let mut pair = Self {
            pair,
            completions,
            domain,
            port,
            inline_bytes,
            list: Vec::new(),
            batch: Default::default(),
        };
        let attributes = sys::ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: port,
            pkey_index: pkey,
            qp_access_flags: (Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_READ).0,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.modify(attributes, mask)?;
        Ok(pair)
    }

    fn modify(&mut self, mut attributes: sys::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let Mask(mask) = mask | Mask::IBV_QP_STATE;
        // SAFETY: the pair is live.
        check(unsafe { sys::ibv_modify_qp(self.pair.get(), &mut attributes, mask as _) })
    }

    /// The header reaches the data path's functions through inline code, which has no bindings.
    fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.domain.context.get()).ops }
    }
}

impl Queue for Pair {
    fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair.get()).qp_num }
    }

    fn inline_bytes(&self) -> u32 {
        self.inline_bytes
    }

    fn ece(&self) -> io::Result<Ece> {
        let mut ece = sys::ibv_ece::default();
        // SAFETY: the pair is live.
        check(unsafe { sys::ibv_query_ece(self.pair.get(), &mut ece) })?;
        Ok([ece.vendor_id, ece.options, ece.comp_mask])
    }

    fn set_ece(&mut self, [vendor_id, options, comp_mask]: Ece) -> io::Result<()> {
        let mut ece = sys::ibv_ece {
            vendor_id,
            options,
            comp_mask,
        };
        // SAFETY: the pair is live.
        check(unsafe { sys::ibv_set_ece(self.pair.get(), &mut ece) })
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        let global = route.global.map(|(index, raw)| sys::ibv_global_route {
            dgid: sys::ibv_gid { raw },
            flow_label: 0,
            sgid_index: index,
            hop_limit: u8::MAX,
            traffic_class: route.traffic_class,
        });
        let mut attributes = sys::ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: route.mtu.ilog2() - 7,
            dest_qp_num: route.queue,
            rq_psn: route.first_packet,
            sq_psn: route.first_packet,
            ah_attr: sys::ibv_ah_attr {
                grh: global.unwrap_or_default(),
                is_global: global.is_some().into(),
                dlid: route.lid,
                sl: route.service_level,
                port_num: self.port,
                ..Default::default()
            },
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            timeout: route.timeout,
            retry_cnt: route.retries,
            // A peer with no receive posted is asked again every 0.64 ms, for ever.
            min_rnr_timer: 12,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let receiving = Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, path | receiving | Mask::IBV_QP_RQ_PSN)?;
        attributes.qp_state = IBV_QPS_RTS;
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let sending = Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(attributes, retries | sending)
    }

    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        let post = self.operations().post_send.ok_or_else(unsupported)?;
        self.list.clear();
        let each = requests.iter();
        (self.list).extend(each.map(|request| (translate(request), entry(request.local))));
        let mut first = null_mut();
        for (request, entry) in self.list.iter_mut().rev() {
            (request.sg_list, request.next) = (entry, first);
            first = request;
        }
        // SAFETY: the pair and the list are live, and the caller answers for the memory.
        check(unsafe { post(self.pair.get(), first, &mut null_mut()) })
    }

    unsafe fn post_receive(&mut self, id: u64, buffer: Span) -> io::Result<()> {
        let post = self.operations().post_recv.ok_or_else(unsupported)?;
        let mut entry = entry(buffer);
        let mut receive = sys::ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the pair is live, and the caller answers for the memory.
        check(unsafe { post(self.pair.get(), &mut receive, &mut null_mut()) })
    }

    fn poll(&mut self, completions: &mut Vec<Done>) -> io::Result<()> {
        let poll = self.operations().poll_cq.ok_or_else(unsupported)?;
        loop {
            // SAFETY: the queue is live, and there is room for that many.
            let count =
                unsafe { poll(self.completions.get(), BATCH as _, self.batch.as_mut_ptr()) };
            let failed = |_| io::Error::other("the completion queue has failed");
            let count = usize::try_from(count).map_err(failed)?;
            completions.extend(self.batch[..count].iter().map(done));
            if count < BATCH {
                return Ok(());
            }
        }
    }

    fn stop(&mut self) -> io::Result<()> {
        let attributes = sys::ibv_qp_attr {
            qp_state: IBV_QPS_ERR,
            ..Default::default()
        };
        self.modify(attributes, Mask(0))
    }
}

fn translate(request: &Request) -> sys::ibv_send_wr {
    let (opcode, remote, immediate) = match request.verb {
        Verb::Send => (opcode::IBV_WR_SEND, Default::default(), 0),
        Verb::Write(remote, None) => (opcode::IBV_WR_RDMA_WRITE, remote, 0),
        Verb::Write(remote, Some(value)) => (opcode::IBV_WR_RDMA_WRITE_WITH_IMM, remote, value),
        Verb::Read(remote) => (opcode::IBV_WR_RDMA_READ, remote, 0),
    };
    let mut translated = sys::ibv_send_wr {
        wr_id: request.id,
        num_sge: 1,
        opcode,
        send_flags: (u32::from(request.is_inline) * Flags::IBV_SEND_INLINE.0)
            | (u32::from(request.is_signalled) * Flags::IBV_SEND_SIGNALED.0),
        ..Default::default()
    };
    translated.__bindgen_anon_1.imm_data = immediate.to_be();
    translated.wr.rdma.remote_addr = remote.address;
    translated.wr.rdma.rkey = remote.key;
    translated
}

fn entry(span: Span) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: span.address,
        length: span.bytes,
        lkey: span.key,
    }
}

fn done(completion: &sys::ibv_wc) -> Done {
    let outcome = match completion.error() {
        None => Ok(completion.imm_data().map(u32::from_be)),
        Some((status, vendor)) => {
            // SAFETY: it gives static text for any value.
            let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) };
            Err(format!("{} (vendor code {vendor})", text.to_string_lossy()))
        }
    };
    let id = completion.wr_id();
    Done { id, outcome }
}

fn unsupported() -> io::Error {
    io::ErrorKind::Unsupported.into()
}
