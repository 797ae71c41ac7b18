//! Wraps the extension `prepared`.

use std::ffi::c_void;

use anyccl_plugin_api::abi::{LaunchArguments, PreparedTable, Submission};

use crate::device::call;
use crate::{DeviceContext, LiveStream, Result};

/// A submission that a device has translated. Dropping it calls no runtime.
pub struct PreparedLaunch {
    table: &'static PreparedTable,
    handle: *mut c_void,
}

// SAFETY: the ABI lets any one thread at a time use it.
unsafe impl Send for PreparedLaunch {}

impl DeviceContext {
    /// Whether it has [`prepare`](Self::prepare).
    pub fn prepares(&self) -> bool {
        self.prepared.is_some()
    }

    /// Translates a submission for many launches.
    ///
    /// # Safety
    ///
    /// The submission must keep the rules of its types.
    pub unsafe fn prepare(
        &self,
        submission: &Submission,
        buffers: &[u8],
    ) -> Result<PreparedLaunch> {
        let table = self.prepared.ok_or_else(|| self.lacks("prepared"))?;
        assert_eq!(buffers.len(), submission.operand_count);
        let handle = call!(self, table, prepare(submission, buffers.as_ptr()) -> value)?;
        Ok(PreparedLaunch { table, handle })
    }

    /// Enqueues what it has prepared, in a stream that is not being captured.
    ///
    /// # Safety
    ///
    /// `launch` must be this device's, and the memory that it names, shifted, must outlive the work.
    pub unsafe fn launch_prepared(
        &self,
        stream: LiveStream,
        launch: &mut PreparedLaunch,
        arguments: &LaunchArguments,
    ) -> Result<()> {
        call!(
            self,
            launch.table,
            launch(stream.raw(), launch.handle, arguments)
        )
    }
}

impl Drop for PreparedLaunch {
    fn drop(&mut self) {
        // SAFETY: `prepare` gave the handle, and it is not used again.
        unsafe { (self.table.release)(self.handle) }
    }
}
