use anyccl_planner::Rank;

/// Why there is no topology or no plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The list of members is empty.
    #[error("a communicator needs at least one rank")]
    NoRanks,
    /// Two ranks cannot reach each other.
    #[error("{first} ({first_offers}) and {second} ({second_offers}) {}", unreachable(.rule))]
    NoTransport {
        /// The lower rank.
        first: Rank,
        /// Its host and ports.
        first_offers: String,
        /// The higher rank.
        second: Rank,
        /// Its host and ports.
        second_offers: String,
        /// The rule that the two must follow, as text.
        rule: Option<Box<str>>,
    },
    /// A field of the policy cannot be used.
    #[error("{0}")]
    Policy(String),
    /// The call makes no sense in this communicator.
    #[error("{0}")]
    Shape(String),
    /// The settings rule out every algorithm.
    #[error(
        "no algorithm can serve this {operation} ({reasons}); allow another in the ALGO setting"
    )]
    NoAlgorithm {
        /// The name of the operation.
        operation: &'static str,
        /// What rules out each algorithm.
        reasons: String,
    },
}

fn unreachable(rule: &Option<Box<str>>) -> String {
    match rule {
        None => {
            "have no transport in common; allow one that reaches both in the TRANSPORTS setting"
                .into()
        }
        Some(rule) => format!(
            "must follow the rule {rule}, but none of its transports joins them; add one that both \
             have to the rule, or see why it is missing with `anyccl info` on each host"
        ),
    }
}

impl From<Error> for anyccl_host::Error {
    fn from(error: Error) -> Self {
        Self::usage(error)
    }
}
