//! Every kind of statement, and who may send it.

use std::fmt;

use super::Write;

/// The principals that may send a kind of statement.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Who {
    Anyone,
    /// People and modules.
    Writers,
    /// People and agents.
    Proposers,
    People,
    /// Admins, and people with `CREATE` on a schema.
    Creators,
    /// Admins too.
    Auditors,
    Admins,
}

macro_rules! statement_kinds {
    ($($kind:ident $name:literal $who:ident,)*) => {
        /// What a statement does. Each procedure is a kind of its own.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum StatementKind {
            $($kind,)*
        }

        impl StatementKind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            /// As `system.commits`, `system.queries` and the metrics show it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }

            pub(crate) fn who(self) -> Who {
                match self {
                    $(Self::$kind => Who::$who,)*
                }
            }
        }
    };
}

statement_kinds! {
    Query "query" Anyone,
    Subscribe "subscribe" Anyone,
    Describe "describe" Anyone,
    ShowCreate "show_create" Anyone,
    Set "set" Anyone,
    Show "show" Anyone,
    Transaction "transaction" Anyone,
    Insert "insert" Writers,
    Ingest "ingest" Writers,
    Script "script" Writers,
    Mutate "mutate" Writers,
    CarryOut "carry_out" Writers,
    CheckContract "check_contract" Writers,
    Propose "propose" Proposers,
    ProposeChange "propose_change" Proposers,
    Withdraw "withdraw" Proposers,
    Approve "approve" People,
    Reject "reject" People,
    RevokeApproval "revoke_approval" People,
    BeginReplay "begin_replay" Admins,
    EndReplay "end_replay" Admins,
    CreateRegister "create_register" Creators,
    AlterTable "alter_table" Creators,
    RegisterContract "register_contract" Admins,
    SetCompatibility "set_compatibility" Admins,
    CreateState "create_state" Creators,
    CreateView "create_view" Creators,
    AlterView "alter_view" Creators,
    CreateProposalKind "create_proposal_kind" Admins,
    DropProposalKind "drop_proposal_kind" Admins,
    CreateSource "create_source" Admins,
    AlterSource "alter_source" Admins,
    DropSource "drop_source" Admins,
    AwaitSource "await_source" Anyone,
    AcceptSkipped "accept_skipped" Admins,
    CreateSchema "create_schema" Admins,
    Drop "drop" Creators,
    DropSchema "drop_schema" Admins,
    Comment "comment" Creators,
    CreatePrincipal "create_principal" Admins,
    AlterPrincipal "alter_principal" Admins,
    DropPrincipal "drop_principal" Admins,
    CreateRole "create_role" Admins,
    DropRole "drop_role" Admins,
    CreatePolicy "create_policy" Admins,
    DropPolicy "drop_policy" Admins,
    ExportDecision "export_decision" Anyone,
    Grant "grant" Admins,
    Revoke "revoke" Admins,
    Cancel "cancel" Admins,
    Compact "compact" Admins,
    CreateTag "create_tag" Admins,
    DeleteTag "delete_tag" Admins,
    Publish "publish" Admins,
    Rebuild "rebuild" Admins,
    ExpireSnapshots "expire_snapshots" Admins,
    Erase "erase" Admins,
    RetireHistory "retire_history" Admins,
    Revert "revert" Admins,
    Apply "apply" Admins,
    DumpSchema "dump_schema" Auditors,
    DumpQueries "dump_queries" Admins,
    Verify "verify" Auditors,
    Backup "backup" Admins,
}

/// As words in a sentence.
impl fmt::Display for StatementKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name().replace('_', " "))
    }
}

impl Write {
    pub(crate) fn kind(&self) -> StatementKind {
        match self {
            Self::Insert { .. } => StatementKind::Insert,
            Self::Mutate { .. } => StatementKind::Mutate,
            Self::CreateRegister { .. } => StatementKind::CreateRegister,
            Self::Alter { .. } | Self::Rename { .. } => StatementKind::AlterTable,
            Self::CreateState(_) => StatementKind::CreateState,
            Self::CreateView(_) => StatementKind::CreateView,
            Self::AlterView { .. } => StatementKind::AlterView,
            Self::CreateProposalKind(_) => StatementKind::CreateProposalKind,
            Self::DropProposalKind { .. } => StatementKind::DropProposalKind,
            Self::CreateSchema { .. } => StatementKind::CreateSchema,
            Self::Drop { .. } => StatementKind::Drop,
            Self::DropSchema { .. } => StatementKind::DropSchema,
            Self::Comment { .. } => StatementKind::Comment,
            Self::CreatePrincipal(_) => StatementKind::CreatePrincipal,
            Self::AlterPrincipal { .. } => StatementKind::AlterPrincipal,
            Self::CreateRole { .. } => StatementKind::CreateRole,
            Self::DropRole { .. } => StatementKind::DropRole,
            Self::CreatePolicy(_) => StatementKind::CreatePolicy,
            Self::DropPolicy { .. } => StatementKind::DropPolicy,
            Self::DropPrincipal { .. } => StatementKind::DropPrincipal,
            Self::Rights { is_grant: true, .. } | Self::Membership { is_grant: true, .. } => StatementKind::Grant,
            Self::Rights { is_grant: false, .. } | Self::Membership { is_grant: false, .. } => StatementKind::Revoke,
        }
    }
}
