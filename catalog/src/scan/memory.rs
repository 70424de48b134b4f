//! The memory of queries, as pools within pools: one query, all agents, and everyone.

use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use std::fmt;
use std::sync::Arc;

use datafusion::common::resources_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use object_store::local::LocalFileSystem;

use super::state::nodes::WAREHOUSE_URL;
use crate::disk::Folder;
use crate::disk::local::create_folder;
use crate::model::error::Error;
use crate::model::limits::Limits;

/// A memory pool that limits each operator that can spill to a share. Such an operator takes all that it is given, and
/// the next one in the same query would then fail.
#[derive(Debug)]
pub(crate) struct QueryMemory {
    all: GreedyMemoryPool,
    share_bytes: usize,
    outer: Option<Arc<dyn MemoryPool>>,
}

impl QueryMemory {
    pub(crate) fn new(bytes: usize, outer: Option<Arc<dyn MemoryPool>>) -> Self {
        // DataFusion's count is cached. The standard library's reads several files each time.
        let partitions = datafusion::common::utils::get_available_parallelism();
        Self { all: GreedyMemoryPool::new(bytes), share_bytes: bytes / (partitions * 2), outer }
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.all.fmt(f)
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "queries"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.all.grow(reservation, bytes);
        self.outer.iter().for_each(|outer| outer.grow(reservation, bytes));
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.all.shrink(reservation, bytes);
        self.outer.iter().for_each(|outer| outer.shrink(reservation, bytes));
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let consumer = reservation.consumer();
        // A sort's merge cannot spill, but with less memory it merges fewer files at a time.
        let can_do_with_less = consumer.can_spill() || consumer.name().starts_with("ExternalSorterMerge");
        if can_do_with_less && reservation.size() > 0 && reservation.size() + bytes > self.share_bytes {
            return resources_err!("{} needs more than its share of {} bytes.", consumer.name(), self.share_bytes);
        }
        self.all.try_grow(reservation, bytes)?;
        let outer = self.outer.as_ref().map_or(Ok(()), |outer| outer.try_grow(reservation, bytes));
        outer.inspect_err(|_| self.all.shrink(reservation, bytes))
    }

    fn reserved(&self) -> usize {
        self.all.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.all.memory_limit()
    }
}

/// Memory, spill files and file access for queries, which can reach the warehouse and nothing else.
pub(crate) fn query_runtime(folder: &Folder, limits: &Limits) -> crate::model::error::Result<Arc<RuntimeEnv>> {
    let builder = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(QueryMemory::new(limits.query_memory_bytes, None)))
        .with_metadata_cache_limit(limits.footer_cache_bytes);
    let runtime = builder.clone().with_temp_file_path(folder.clean_spill()?).build_arc().or_else(|error| {
        tracing::error!("until a restart, no query can spill to disk: {error}");
        builder
            .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled))
            .build_arc()
    })?;
    create_folder(folder.local())?;
    let warehouse = LocalFileSystem::new_with_prefix(folder.local());
    let warehouse = warehouse.map_err(|cause| Error::file(folder.local(), cause))?;
    runtime.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    runtime.register_object_store(ObjectStoreUrl::parse(WAREHOUSE_URL)?.as_ref(), Arc::new(warehouse));
    Ok(runtime)
}
