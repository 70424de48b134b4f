//! Delta's deletion vectors: for each data file, one bitmap of all the rows that it has lost. It blocks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use roaring::RoaringTreemap;
use serde_json::{Value, json};
use uuid::Uuid;

use super::ledger::{RowFile, Vector};
use super::rows::Places;
use crate::disk::Folder;
use crate::disk::file::StoredFile;
use crate::model::error::Result;

const FILE_VERSION: u8 = 1;
const MAGIC: [u8; 4] = 1_681_511_377_u32.to_le_bytes();
/// Comes before each vector.
const LENGTH_BYTES: usize = 4;
const Z85: &[u8; 85] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";

fn file_name(id: &str) -> String {
    format!("deletion_vector_{id}.bin")
}

impl Vector {
    pub(super) fn path(&self, location: &str) -> String {
        format!("{location}/data/{}", file_name(&self.file_id))
    }

    /// As an action of the log has it.
    pub(super) fn descriptor(&self, cardinality: u64) -> Value {
        let id = Uuid::parse_str(&self.file_id).unwrap_or_default().as_u128();
        let words = (0..4).rev().map(|place| (id >> (32 * place)) as u32);
        let digits =
            words.flat_map(|word| (0..5).rev().map(move |power| Z85[(word / 85_u32.pow(power) % 85) as usize] as char));
        json!({
            "storageType": "u", "pathOrInlineDv": format!("data{}", String::from_iter(digits)),
            "offset": self.offset, "sizeInBytes": self.bytes, "cardinality": cardinality,
        })
    }
}

/// Gives each of `files` that has `places` a new vector. They all lie in one new file.
pub(super) fn add<'a>(
    files: impl Iterator<Item = &'a mut RowFile>,
    places: &Places,
    folder: &Folder,
    location: &str,
) -> Result<Arc<StoredFile>> {
    let (file_id, mut output, mut earlier) = (Uuid::new_v4().to_string(), vec![FILE_VERSION], HashMap::new());
    for own in files {
        let Some(rows) = places.get(&own.file.path) else { continue };
        let mut all = RoaringTreemap::from_bitmaps([(0, rows.clone())]);
        if let Some(old) = &own.vector {
            let path = old.path(location);
            let bytes = match earlier.entry(path.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(folder.read(&path)?),
            };
            let bitmap = bytes.get(old.offset + LENGTH_BYTES + MAGIC.len()..).unwrap_or_default();
            all |= RoaringTreemap::deserialize_from(bitmap).map_err(|cause| folder.error(&path, cause))?;
        }
        let (mut vector, mut checksum) = (MAGIC.to_vec(), flate2::Crc::new());
        all.serialize_into(&mut vector).map_err(|cause| folder.error(location, cause))?;
        checksum.update(&vector);
        own.vector = Some(Vector { file_id: file_id.clone(), offset: output.len(), bytes: vector.len() });
        output.extend([&(vector.len() as u32).to_be_bytes(), &vector[..], &checksum.sum().to_be_bytes()].concat());
    }
    let file = folder.new_file(&format!("{location}/data"), &file_name(&file_id))?;
    file.write_unsynced(&output).map(|()| file)
}
