//! The `ib` net plugin: RDMA over InfiniBand. `anyccl-verbs` does the work.

anyccl_plugin_api::export_net!("ib", anyccl_verbs::InfiniBand, messages, direct; fence, options, regions, resends);
