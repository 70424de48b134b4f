//! Iceberg's metadata tables, as iceberg-datafusion gives them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch};
use datafusion::catalog::{CatalogProvider, TableProvider};
use datafusion::datasource::MemTable;
use futures::TryStreamExt;
use iceberg::io::MemoryStorageFactory;
use iceberg::memory::{MEMORY_CATALOG_WAREHOUSE, MemoryCatalogBuilder};
use iceberg::spec::{Schema, TableMetadata};
use iceberg::{Catalog, CatalogBuilder, TableCreation, TableIdent};
use iceberg_datafusion::IcebergCatalogProvider;
use iceberg_datafusion::metadata_table::IcebergMetadataTableProvider;

use super::tables::Tables;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::table::{CATALOG, Table};

/// Registers have none, and the crate repeats the counts of data files for them.
fn without_delete_files(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, values)| {
        match field.name().ends_with("_delete_files_count") {
            true => Arc::new(Int32Array::from_value(0, batch.num_rows())),
            false => values.clone(),
        }
    });
    Ok(RecordBatch::try_new(batch.schema(), columns.collect())?)
}

impl Tables<'_> {
    pub const ICEBERG_TABLES: [&'static str; 3] = ["snapshots", "manifests", "history"];

    async fn metadata_path(self, table: &Table) -> Result<Option<String>> {
        Ok(match self.store.publishing().exposed_table(table.id).await? {
            Some(exposed) => exposed.metadata_path(),
            None => self.store.live.register(table.id)?.publication().map(|own| own.metadata_path),
        })
    }

    /// Where a table's present Iceberg metadata lies, and its text. One that was never published is published now.
    pub async fn iceberg_metadata(self, table: &Table) -> Result<(String, Vec<u8>)> {
        if self.metadata_path(table).await?.is_none() {
            self.store.publishing().publish(table).await?;
        }
        let path = self.metadata_path(table).await?;
        let path = path.ok_or_else(|| Error::not_found(format!("{} is no longer an Iceberg table.", table.name)))?;
        Ok((self.store.folder.url(&path), self.store.folder.read(&path)?))
    }

    /// The rows are read at once, since the crate's provider ignores projections and holds no file.
    pub async fn iceberg_table(self, table: &Table, kind: &str) -> Result<Arc<dyn TableProvider>> {
        let register = self.store.live.register(table.id)?;
        let _upkeep = register.upkeep.lock().await;
        let unpublished = || {
            Error::new(
                ErrorKind::Precondition,
                format!("{} has no Iceberg metadata yet. CALL system.publish() writes it.", table.name),
            )
        };
        let path = register.publication().ok_or_else(unpublished)?.metadata_path;

        // The crate serves these tables only through a catalog. Its files are in memory, so that it need not know the warehouse.
        let settings = HashMap::from([(MEMORY_CATALOG_WAREHOUSE.to_owned(), "memory://".to_owned() + CATALOG)]);
        let catalog = MemoryCatalogBuilder::default()
            .with_storage_factory(Arc::new(MemoryStorageFactory))
            .load(CATALOG, settings)
            .await?;
        let name = TableIdent::from_strs([CATALOG, "register"])?;
        catalog.create_namespace(name.namespace(), HashMap::new()).await?;
        // Only a table gives a way to those files.
        let empty = TableCreation::builder().name("empty".to_owned()).schema(Schema::builder().build()?).build();
        let memory = catalog.create_table(name.namespace(), empty).await?.file_io().clone();
        let (metadata, folder) = (self.store.folder.read(&path)?, path.rsplit_once('/').unwrap_or_default().0);
        for snapshot in serde_json::from_slice::<TableMetadata>(&metadata)?.snapshots() {
            let list = self
                .store
                .folder
                .read(&format!("{folder}/{}", snapshot.manifest_list().rsplit('/').next().unwrap_or_default()))?;
            memory.new_output(snapshot.manifest_list())?.write(list.into()).await?;
        }
        memory.new_output(self.store.folder.url(&path))?.write(metadata.into()).await?;
        catalog.register_table(&name, self.store.folder.url(&path)).await?;
        let missing = || Error::internal(format!("Iceberg has no metadata table {kind}."));
        let schema = IcebergCatalogProvider::try_new(Arc::new(catalog)).await?.schema(CATALOG).ok_or_else(missing)?;
        let provider = schema.table(&format!("register${kind}")).await?.ok_or_else(missing)?;
        let own = provider.downcast_ref::<IcebergMetadataTableProvider>().ok_or_else(missing)?.clone();
        let batches = IcebergMetadataTableProvider::scan(own)
            .await?
            .and_then(async |batch| Ok(without_delete_files(&batch)?))
            .try_collect()
            .await?;
        Ok(Arc::new(MemTable::try_new(provider.schema(), vec![batches])?))
    }
}
