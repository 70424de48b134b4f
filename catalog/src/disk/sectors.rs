//! A checksum for each sector of a file, so that a reader of a few bytes can check just those.

use flate2::Crc;

pub(crate) const SECTOR_BYTES: usize = 4096;

pub(crate) fn crc(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// Works the checksums out as a file is written.
#[derive(Default)]
pub(crate) struct SectorWriter {
    sums: Vec<u32>,
    open: Crc,
}

impl SectorWriter {
    pub(crate) fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let now;
            (now, bytes) = bytes.split_at(bytes.len().min(SECTOR_BYTES - self.open.amount() as usize));
            self.open.update(now);
            if self.open.amount() as usize == SECTOR_BYTES {
                self.sums.push(std::mem::take(&mut self.open).sum());
            }
        }
    }

    /// The checksums of the sectors that are complete, as they are stored.
    pub(crate) fn table(&self) -> Vec<u8> {
        self.sums.iter().flat_map(|sum| sum.to_le_bytes()).collect()
    }
}

/// Whether `bytes`, which begin with the sector `first`, agree with a table. What lies beyond the table is not checked.
pub(crate) fn agree(table: &[u8], first: usize, bytes: &[u8]) -> bool {
    let sums = table.as_chunks().0.iter().skip(first);
    bytes.chunks(SECTOR_BYTES).zip(sums).all(|(sector, sum)| crc(sector) == u32::from_le_bytes(*sum))
}
