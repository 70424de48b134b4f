//! Opens an `.xlsx` workbook within limits, picks its sheet, and copies that sheet's cells to a temporary file.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Cursor, Read, Write};

use asofdb_catalog::model::limits::Limits;
use asofdb_meter::Account;
use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxError, XlsxFormulaMetadata};
use flate2::CrcWriter;
use flate2::bufread::DeflateDecoder;

use super::cells::Cell;
use super::input::{Input, UNPACKED_TIMES_MAX, unreadable};
use super::sheet::{Fault, Row, Sheet, column_letters};
use super::{Reading, Result, argument, carefully};
use crate::process::Failure;
use crate::spreadsheet::{SHEET_COLUMNS_MAX, SHEET_ROWS_MAX};

/// Begins each part of a zip file.
pub(super) const PART_START: &[u8] = b"PK\x03\x04";
const PART_HEADER_BYTES: usize = 30;
const DEFLATED: usize = 8;
const FILE_BYTES_MAX: u64 = 256 << 20;
const UNPACKED_BYTES_MAX: u64 = 2 << 30;
/// A workbook may always unpack to this, however small it is.
const UNPACKED_BYTES_MIN: u64 = 64 << 20;
/// Mostly for its texts, which all sheets share.
const MEMORY_BYTES_MAX: usize = 1 << 30;
/// Counts empty cells too, since a register stores them.
const CELLS_MAX: u64 = 200_000_000;

type Workbook = Xlsx<Cursor<Vec<u8>>>;

fn too_large(why: String) -> Failure {
    format!("it is too large for a workbook: {why}. Save the sheet as CSV.").into()
}

fn damaged(cause: XlsxError) -> Failure {
    format!("it is cut short or damaged: {cause}.").into()
}

/// Unpacks whatever could be a part. The sizes that a zip file states may be false, and `calamine` stops reading a part before
/// its checksum is compared.
fn check_parts(zip: &[u8]) -> Result<()> {
    let bytes_max = (zip.len() as u64 * UNPACKED_TIMES_MAX).clamp(UNPACKED_BYTES_MIN, UNPACKED_BYTES_MAX);
    let mut bytes = 0;
    for (start, header) in zip.windows(PART_HEADER_BYTES).enumerate().filter(|(_, own)| own.starts_with(PART_START)) {
        let field = |at: usize| usize::from(u16::from_le_bytes([header[at], header[at + 1]]));
        // The header ends with the lengths of the name and of the extra field that follow it.
        let packed = zip.get(start + PART_HEADER_BYTES + field(26) + field(28)..).unwrap_or_default();
        let (mut part, mut sum) = (DeflateDecoder::new(packed), CrcWriter::new(io::sink()));
        let unpacked = io::copy(&mut part.by_ref().take(bytes_max - bytes + 1), &mut sum);
        bytes += part.total_out().max(part.total_in());
        if bytes > bytes_max {
            return Err(too_large(format!("it unpacks to more than {} MiB", bytes_max >> 20)));
        }
        // A writer that cannot go back puts the checksum after the part, perhaps behind a signature.
        let rest = part.into_inner();
        let stated = [header.get(14..18), rest.get(..4), rest.get(4..8)];
        if field(8) == DEFLATED && (unpacked.is_err() || !stated.contains(&Some(&sum.crc().sum().to_le_bytes()[..]))) {
            return Err("it is cut short or damaged: a part of it does not match its checksum.".into());
        }
    }
    Ok(())
}

fn open(input: &Input) -> Result<Workbook> {
    let mut zip = Vec::new();
    input.read().take(FILE_BYTES_MAX + 1).read_to_end(&mut zip).map_err(unreadable)?;
    if zip.len() as u64 > FILE_BYTES_MAX {
        return Err(too_large(format!("it has more than {} MiB", FILE_BYTES_MAX >> 20)));
    }
    check_parts(&zip)?;
    Xlsx::new(Cursor::new(zip)).map_err(|cause| {
        format!("it is no .xlsx workbook, or is damaged: {cause}. Unpack a zip file, and save any other workbook as .xlsx or CSV.")
            .into()
    })
}

fn has_values(workbook: &mut Workbook, sheet: &str) -> Result<bool> {
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(damaged)?;
    while let Some(cell) = cells.next_cell_with_formula_metadata().map_err(damaged)? {
        if cell.value != DataRef::Empty || cell.formula.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The one that is named, or else the only one that shows and has values.
fn choose_sheet(workbook: &mut Workbook, wanted: Option<&str>) -> Result<String> {
    let mut sheets = workbook.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
    let list = |names: Vec<&String>| names.into_iter().map(|name| argument(name)).collect::<Vec<_>>().join(", ");
    let all = list(sheets.iter().map(|sheet| &sheet.name).collect());
    if let Some(wanted) = wanted {
        let found = sheets.iter().find(|sheet| sheet.name.to_lowercase() == wanted.to_lowercase());
        return Ok(found.ok_or_else(|| format!("it has no sheet {}. It has {all}.", argument(wanted)))?.name.clone());
    }
    let mut filled = Vec::new();
    for sheet in sheets.iter().filter(|sheet| sheet.visible == SheetVisible::Visible) {
        filled.extend(has_values(workbook, &sheet.name)?.then_some(&sheet.name));
    }
    match filled[..] {
        [only] => Ok(only.clone()),
        [] => {
            Err(format!("no sheet that shows has any values. It has {all}, and --sheet also reads a hidden one.")
                .into())
        }
        _ => Err(format!("it has several sheets with values: {}. Name one with --sheet.", list(filled)).into()),
    }
}

/// Whether a formula adds up cells of its own column, or is that of a table's Total Row.
fn is_total(formula: &str, column: u32) -> bool {
    let (formula, letters) = (formula.replace('$', "").to_uppercase(), column_letters(column));
    let is_in_column = |cell: &str| cell.split(|own: char| !own.is_ascii_alphabetic()).next() == Some(&letters[..]);
    let mut summed =
        ["SUM(", "SUBTOTAL(9,", "SUBTOTAL(109,"].into_iter().filter_map(|start| formula.strip_prefix(start));
    summed.any(|cells| cells.split_once(':').is_some_and(|(from, to)| is_in_column(from) && is_in_column(to)))
        || (formula.starts_with("SUBTOTAL(109,") && formula.contains('['))
}

/// By row and column, what the values alone do not show.
fn faults(workbook: &mut Workbook, sheet: &str) -> Result<BTreeMap<(u32, u32), Fault>> {
    let merged = workbook.merge_cells_by_sheet_name(sheet).map_err(damaged)?.into_iter();
    let mut faults: BTreeMap<_, _> =
        merged.filter(|cells| cells.end.0 > cells.start.0).map(|cells| (cells.start, Fault::Merged)).collect();
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(damaged)?;
    while let Some(cell) = cells.next_cell_with_formula_metadata().map_err(damaged)? {
        let fault = match &cell.formula {
            Some(XlsxFormulaMetadata::Normal { formula } | XlsxFormulaMetadata::Shared { formula, .. })
                if is_total(formula, cell.pos.1) =>
            {
                Fault::Total
            }
            Some(_) if cell.value == DataRef::Empty => Fault::NotCalculated,
            _ => continue,
        };
        faults.insert(cell.pos, fault);
    }
    Ok(faults)
}

/// Writes the rows that have values, one to a line. The size that a sheet states is ignored, as many programs misstate it.
fn copy_rows(workbook: &mut Workbook, sheet: &mut Sheet, mut output: impl Write) -> Result<()> {
    let (faults, is_1904) = (faults(workbook, &sheet.name)?, workbook.has_1904_epoch());
    let mut cells = workbook.worksheet_cells_reader(&sheet.name).map_err(damaged)?;
    let (mut row, mut last, mut rows) = (Row::default(), None, 0);
    let (mut row_bytes, mut bytes) = (0, 0);
    let mut write = |row: Row| -> Result<()> {
        if !row.cells.is_empty() {
            serde_json::to_writer(&mut output, &row)?;
            output.write_all(b"\n")?;
        }
        Ok(())
    };
    while let Some((cell, style)) = cells.next_cell_with_style_id().map_err(damaged)? {
        let (place @ (number, column), line) = (cell.get_position(), u64::from(cell.get_position().0) + 1);
        let format = cells.styles().get(style).and_then(|style| style.number_format.as_ref());
        let value = Cell::of(cell.get_value(), format.map_or("", |own| &own.format_code), is_1904);
        let fault = faults.get(&place).copied().filter(|fault| value.is_some() || *fault != Fault::Merged);
        let Some(value) = value.or(fault.map(|_| Cell::Text(String::new()))) else { continue };
        if last.replace(place) >= Some(place) || number >= SHEET_ROWS_MAX || column >= SHEET_COLUMNS_MAX {
            return Err(format!("it is damaged: a cell of row {line} is out of order, or outside any sheet.").into());
        }
        if line != row.line {
            write(std::mem::replace(&mut row, Row { line, cells: Vec::new() }))?;
            (rows, row_bytes) = (rows + 1, 0);
        }
        sheet.note(line, column, &value);
        (row_bytes, bytes) = (row_bytes + value.text().len(), bytes + value.text().len() as u64);
        if rows * sheet.width() as u64 > CELLS_MAX {
            return Err(too_large(format!("its rows and columns span more than {CELLS_MAX} cells")));
        } else if row_bytes > Limits::ROW_BYTES_MAX {
            return Err(too_large(format!("row {line} has more than {} MiB", Limits::ROW_BYTES_MAX >> 20)));
        } else if bytes > UNPACKED_BYTES_MAX {
            return Err(too_large(format!("its cells have more than {} MiB", UNPACKED_BYTES_MAX >> 20)));
        }
        row.cells.push((column, value, fault));
    }
    write(row)?;
    Ok(output.flush()?)
}

/// Gives the copy, which stands for the workbook from here on.
pub(super) fn unpack(input: &Input, reading: &Reading) -> Result<(Input, Sheet)> {
    let copy = tempfile::tempfile()?;
    let work = || -> Result<Sheet> {
        let mut workbook = open(input)?;
        let mut sheet = Sheet::new(choose_sheet(&mut workbook, reading.sheet.as_deref())?);
        sheet.has_others = workbook.sheets_metadata().len() > 1;
        copy_rows(&mut workbook, &mut sheet, BufWriter::new(&copy)).map(|()| sheet)
    };
    let sheet = carefully(|| Ok::<_, Failure>(Account::within(MEMORY_BYTES_MAX, work)))?
        .ok_or_else(|| too_large(format!("it needs more than {} MiB of memory", MEMORY_BYTES_MAX >> 20)))??;
    Ok((input.with_contents(copy)?, sheet))
}
