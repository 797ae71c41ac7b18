//! How messages name a call.

use std::fmt;

use anyccl_planner::Operation;
use anyccl_scheduler::{Label, Origin};

/// Shows a transfer as the user stated it.
pub struct Words(pub Label);

impl Words {
    /// The call that it is a part of.
    pub(crate) fn call(&self) -> String {
        let bytes = self.0.shape.count;
        match self.0.origin {
            Origin::Itself | Origin::Barrier | Origin::Exchange => self.to_string(),
            Origin::AllToAll => "all-to-all".into(),
            // An empty one may stand for messages whose sizes differ from rank to rank.
            Origin::Gather(root) if bytes == 0 => format!("gather with root {}", root.0),
            Origin::Scatter(root) if bytes == 0 => format!("scatter with root {}", root.0),
            Origin::Gather(root) => format!("gather of {bytes} bytes with root {}", root.0),
            Origin::Scatter(root) => format!("scatter of {bytes} bytes with root {}", root.0),
        }
    }

    /// What follows the words for a message, to name its call.
    pub(crate) fn context(&self) -> String {
        match self.0.origin {
            Origin::Itself | Origin::Barrier | Origin::Exchange => String::new(),
            _ => format!(" in {}", self.call()),
        }
    }
}

impl fmt::Display for Words {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.origin == Origin::Barrier {
            return f.write_str("barrier");
        }
        let operation = self.0.shape.operation;
        let count = self.0.shape.count;
        // As in `call`, an empty one gives no size.
        let is_gather_or_scatter = matches!(self.0.origin, Origin::Gather(_) | Origin::Scatter(_));
        f.write_str(operation.name())?;
        match operation.reducer() {
            Some(reducer) => {
                let reducer = format!("{reducer:?}").to_lowercase();
                write!(
                    f,
                    " ({reducer}) of {count} {}",
                    self.0.shape.data_type.name()
                )?;
            }
            None if count == 0 && is_gather_or_scatter => {}
            None => write!(f, " of {count} bytes")?,
        }
        match operation {
            Operation::Send(rank) => write!(f, " to {rank}{}", self.context()),
            Operation::Receive(rank) => write!(f, " from {rank}{}", self.context()),
            Operation::Reduce(_, root) | Operation::Broadcast(root) => {
                write!(f, " with root {}", root.0)
            }
            _ => Ok(()),
        }
    }
}
